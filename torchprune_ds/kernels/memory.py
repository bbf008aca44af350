"""Keeping a step's large tensors in memory that has been touched before."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import other_storage_users, owns_its_memory, references

# Below this many entries, looking after a block costs more than asking the allocator for another.
RECYCLED = 1 << 18


class Recycler:
    """``empty_like`` that hands out its last result again, once nothing else refers to it.

    Torch has no caching allocator on the CPU, and touching fresh pages costs more than masking.
    """

    def __init__(self) -> None:
        self.spares: dict[torch.dtype, Tensor] = {}

    def empty_like(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        block = self.spares.get(dtype or like.dtype)
        if block is not None:
            # Claim first and count second, so that two threads cannot both find it idle.
            claim = block.data
            if (
                other_storage_users(block) == 1
                and (block.shape, block.stride()) == (like.shape, like.stride())
                and block.is_inference() == torch.is_inference_mode_enabled()
                and owns_its_memory(block)
            ):
                return claim
        return self.adopt(torch.empty_like(like, dtype=dtype))

    def adopt(self, tensor: Tensor) -> Tensor:
        """Let the spare block go, and reuse the memory of `tensor` when its users are done."""
        self.spares[tensor.dtype] = tensor.data
        return tensor


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a freed block to the system just before the next is asked for.

    It keeps twice the largest mapped block of under 32 MB that it has seen freed: see mallopt(3).
    The first few may fit into holes of the heap rather than be mapped. None is ever touched.
    """
    blocks = [torch.empty(31 << 20, dtype=torch.uint8, device="cpu") for _ in range(6)]
    del blocks


class Workspace:
    """What one masked tensor keeps from step to step to save time."""

    def __init__(self) -> None:
        self.masker: Any = None
        self.recycler = Recycler()

    def recycler_for(self, trained: Tensor) -> Recycler | None:
        """Memory is held only while `trained` is being trained on the CPU."""
        if trained.requires_grad and torch.is_grad_enabled() and trained.is_cpu:
            return self.recycler
        self.release()
        return None

    def release(self) -> None:
        self.recycler.spares.clear()


def is_temporary(counts: tuple[int, ...], grad: Tensor) -> bool:
    """Whether autograd alone holds `grad`, so that nobody would see it change.

    `counts` is ``references(grad)``, taken in the ``backward`` that `grad` was given to.
    """
    # A debugger or profiler holds references of its own.
    observed = sys.gettrace() or sys.getprofile()
    return not observed and counts in _counts_of_temporaries() and owns_its_memory(grad)


@functools.cache
def _counts_of_temporaries() -> list[tuple[int, ...]]:
    """Measured, as they depend on the versions of Python and torch."""
    counts = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> None:
            counts.append(references(grad))

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(2, 2, device="cpu", requires_grad=True)
        # A convolution's gradient is a new tensor, and a linear layer's is a view of one.
        (Probe.apply(x).neg() + Probe.apply(x).t().neg()).sum().backward()
    return counts
