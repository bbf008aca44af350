"""N:M sparsity: N of every M consecutive inputs of an output are kept."""

import torch
from torch import Tensor

from .. import kernels
from ..kernels.bits import has_channels_last
from .entries import Entries


class Groups(Entries):
    """Each entry has a score, and competes only within its group."""

    def __init__(self, keep: int, size: int, axis: int) -> None:
        super().__init__()
        self.keep, self.size, self.axis = keep, size, axis

    def __str__(self) -> str:
        return f"{self.keep}:{self.size}"

    def fixed_count(self, shape: torch.Size) -> int:
        return shape.numel() // self.size * self.keep

    def allows(self, mask: Tensor) -> bool:
        counts = mask.unflatten(self.axis, (-1, self.size)).sum(self.axis + 1)
        return bool((counts == self.keep).all())

    def select(
        self, scores: Tensor, competitors: Tensor | None, keep: Tensor | int
    ) -> tuple[Tensor, bool]:
        last = has_channels_last(scores)
        return kernels.select_in_groups(scores, self.keep, self.size, self.axis, last), last
