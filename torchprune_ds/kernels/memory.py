"""Reuse of one block of memory for a tensor's masked weights and then for its score gradient."""

from typing import Any

import torch
from torch import Tensor

from ..torch_internals import storage_users

# The system allocator serves smaller blocks well.
MIN_ENTRIES = 1 << 16


class Recycler:
    """``empty_like`` that hands out its last result again, once nothing else refers to it.

    Torch has no caching allocator on the CPU, and touching fresh pages costs more than masking.
    """

    def __init__(self) -> None:
        # The block, and the number of users that its storage has while it is idle.
        self.spare: tuple[Tensor, int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def __call__(self, like: Tensor) -> Tensor:
        if like.numel() < MIN_ENTRIES:
            return torch.empty_like(like)
        if self.spare is not None:
            block, idle = self.spare
            # Claim first and count second, so that two threads cannot both find it idle.
            claim = block.data
            if (
                storage_users(block) == idle + 1
                and (block.dtype, block.shape, block.stride())
                == (like.dtype, like.shape, like.stride())
                and block.is_inference() == torch.is_inference_mode_enabled()
                and block.untyped_storage().nbytes() == like.nbytes
                and not block.is_shared()
            ):
                return claim
        block = torch.empty_like(like)
        idle, claim = storage_users(block), block.data
        self.spare = block, idle
        return claim
