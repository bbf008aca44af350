"""The pattern in which every entry is a unit."""

import torch
from torch import Tensor

from .. import kernels
from .base import Pattern


class Entries(Pattern):
    def __init__(self, signed: bool = False) -> None:
        self.signed = signed

    def score_shape(self, shape: torch.Size) -> torch.Size:
        return shape

    def expand(self, units: Tensor, shape: torch.Size) -> Tensor:
        return units

    def reduce(self, entries: Tensor) -> Tensor:
        return entries

    def apply(self, values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
        return kernels.apply(values, bits, channels_last)

    def score_gradient(
        self, grad: Tensor, weight: Tensor, bits: Tensor, channels_last: bool
    ) -> Tensor:
        return kernels.score_gradient(grad, weight, bits, channels_last)


ENTRIES = Entries()
SIGNED_ENTRIES = Entries(signed=True)
