"""What every mask parametrization shares, and the simplest one: a mask that does not learn."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._compat import KeepsDtypes, own_parameters
from ..kernels.bits import pack_bits, unpack_bits
from ..patterns.entries import ENTRIES
from .straight_through import apply_selection

ALREADY_MASKED = (
    "already has a live mask; call torchprune_ds.to_prune or torchprune_ds.remove first"
)


class Owner(Protocol):
    module: nn.Module
    name: str


class Masking(KeepsDtypes):
    """A parametrization that computes W ⊙ H. Subclasses say where H comes from."""

    def __init__(self, shape: torch.Size, train_weights: bool) -> None:
        super().__init__()
        self.shape = shape
        self.train_weights = train_weights
        # Where this was attached: several places, if the tensor is tied.
        self.owners: list[Owner] = []
        # Whether a module that this does not mask holds W too, or None if nobody has looked.
        self.shares_weight: bool | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Owners that are copied too add themselves again.
        return super().__getstate__() | {"owners": []}

    @property
    def mask(self) -> Tensor:
        """H as booleans, computed now."""
        raise NotImplementedError

    def mask_in_use(self) -> Tensor:
        """H as the layer's next read would have it, which is cheaper for a whole model."""
        return self.mask

    def masked(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, weight: Tensor) -> Tensor:
        if weight.shape != self.shape:
            raise self._misfit(weight)
        # Anything but a frozen Parameter may carry a gradient or a tangent.
        if not self.train_weights and (weight.requires_grad or type(weight) is not nn.Parameter):
            weight = weight.detach()
        try:
            return self.masked(weight)
        except AttributeError as error:
            # Module.__getattr__ would swallow it and report that the layer has no weight.
            raise RuntimeError(f"{type(self).__name__} failed: {error}") from error

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Assigning to a masked tensor replaces W and keeps H."""
        if weight.shape != self.shape:
            raise self._misfit(weight)
        return weight

    def _misfit(self, weight: Tensor) -> ValueError:
        return ValueError(
            f"the mask has shape {tuple(self.shape)}, but the tensor has {tuple(weight.shape)}"
        )

    def was_stripped(self) -> bool:
        """Whether torch's ``remove_parametrizations`` has taken this off, which tells nobody."""
        for owner in self.owners:
            if owner.name not in own_parameters(owner.module):
                return False
        return bool(self.owners)

    def release(self) -> None:
        """Called once this is off its model."""


class FixedMask(Masking):
    """A constant mask, held at one bit an entry."""

    bits: Tensor

    def __init__(self, bits: Tensor, shape: torch.Size, train_weights: bool = False) -> None:
        super().__init__(shape, train_weights)
        self.register_buffer("bits", bits)

    @staticmethod
    def of(mask: Tensor, train_weights: bool) -> "FixedMask":
        return FixedMask(pack_bits(mask), mask.shape, train_weights)

    @property
    def mask(self) -> Tensor:
        return unpack_bits(self.bits, self.shape)

    def masked(self, weight: Tensor) -> Tensor:
        return apply_selection(weight, None, self.bits, False, ENTRIES)
