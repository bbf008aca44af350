"""A pattern says what a unit is: the part of a weight that one score keeps or drops."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .. import kernels
from ..kernels.bits import has_channels_last, masked_by, unpack_bits, with_signs


class Pattern(ABC):
    """The three abstract methods are enough. Override the others to constrain or to speed up.

    `bits` and `channels_last` are a selection of units, as ``kernels.contract`` defines it.
    """

    # Whether scores are ranked with their signs, rather than by magnitude.
    signed = False
    # The entries in a unit, by which an amount is divided.
    unit_size = 1

    @abstractmethod
    def score_shape(self, shape: torch.Size) -> torch.Size:
        """The shape of the scores of a weight of this `shape`."""

    @abstractmethod
    def expand(self, units: Tensor, shape: torch.Size) -> Tensor:
        """Give each entry of a weight the value of its unit."""

    @abstractmethod
    def reduce(self, entries: Tensor) -> Tensor:
        """Add up the values of each unit's entries."""

    def fixed_count(self, shape: torch.Size) -> int | None:
        """How many units are kept, if the pattern itself decides that."""
        return None

    def allows(self, mask: Tensor) -> bool:
        """Whether any scores give `mask`, at some amount."""
        return torch.equal(self.expand(self.reduce(mask).bool(), mask.shape), mask)

    def select(
        self, scores: Tensor, competitors: Tensor | None, keep: Tensor | int
    ) -> tuple[Tensor, bool]:
        """`bits` and `channels_last` for the units among the `keep` largest."""
        channels_last = has_channels_last(scores)
        return kernels.select(scores, competitors, keep, self.signed, channels_last), channels_last

    def mask(self, shape: torch.Size, bits: Tensor, channels_last: bool) -> Tensor:
        return self.expand(unpack_bits(bits, self.score_shape(shape), channels_last), shape)

    def apply(self, values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
        """`values`, of the weight's shape, with the dropped units zeroed."""
        return masked_by(values, self.mask(values.shape, bits, channels_last))

    def score_gradient(
        self, grad: Tensor, weight: Tensor, bits: Tensor, channels_last: bool
    ) -> Tensor:
        """dL/dS from `grad`, which is dL/d(W ⊙ H)."""
        return with_signs(self.reduce(grad.float() * weight.float()), bits, channels_last)
