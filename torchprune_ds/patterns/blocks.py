"""Block sparsity: a unit is a tile of outputs by inputs, at one tap of a convolution."""

import torch
from torch import Tensor

from ..kernels.bits import SAME_SIZE_INTEGER, unpack_bits
from .base import Pattern


class Blocks(Pattern):
    def __init__(self, axis: int, sides: tuple[int, int]) -> None:
        """A tile has `sides` along the weight's `axis` and the next, in the weight's own order."""
        self.axis, self.sides = axis, sides
        self.unit_size = sides[0] * sides[1]

    def __str__(self) -> str:
        return "blocks of {}x{}".format(*self.sides)

    def score_shape(self, shape: torch.Size) -> torch.Size:
        sizes = list(shape)
        for offset, side in enumerate(self.sides):
            sizes[self.axis + offset] //= side
        return torch.Size(sizes)

    def expand(self, units: Tensor, shape: torch.Size) -> Tensor:
        return self._widened(units).repeat_interleave(self.sides[0], self.axis)

    def reduce(self, entries: Tensor) -> Tensor:
        # Whole rows first, which is the sum that runs along memory.
        for axis, side in enumerate(self.sides, self.axis):
            if side > 1:
                entries = entries.unflatten(axis, (-1, side)).sum(axis + 1)
        return entries

    def apply(self, values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
        """One pass, in which the rows of a tile share one row of mask. Moving bits gives +0."""
        integer = SAME_SIZE_INTEGER[values.itemsize]
        units = unpack_bits(bits, self.score_shape(values.shape), channels_last)
        keep = self._widened(units.to(integer).neg_()).unsqueeze(self.axis + 1)
        rows = values.detach().view(integer).unflatten(self.axis, (-1, self.sides[0]))
        return (rows & keep).flatten(self.axis, self.axis + 1).view(values.dtype)

    def _widened(self, units: Tensor) -> Tensor:
        return units.repeat_interleave(self.sides[1], self.axis + 1)
