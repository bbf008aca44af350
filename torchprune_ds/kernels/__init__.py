"""One contract with three implementations that agree bit for bit.

``keep_top_k(values, scores, competitors, keep, signed)``
    `values`, zeroed wherever `scores` is not among the `keep` largest of scores and competitors.
``split_top_k(scores, keep, signed)``
    How many of the `keep` largest entries of several tensors lie in each.
``score_gradient(grad, weight, scores)``
    ``grad * weight * sign(scores)``, with sign(0) = +1.

Magnitudes are ranked unless `signed`. Among equals the earlier tensor wins, then the lower flat
index. Scores are float32 or float64, and a non-finite one is an error. Callers check the shapes.
An implementation may get the memory for its result from the caller's ``allocate``.

The CPU also has fused versions of two jobs that plain torch does elsewhere: applying a packed mask,
and the update in ``fit``.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import has_address, is_plain_eager
from . import portable
from .portable import Allocate

NAMES = ("auto", "portable", "triton")
_choice = "auto"


@contextlib.contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Choose how masks are computed inside a ``with`` block, in every thread.

    Args:
        name: ``"auto"`` (Numba on the CPU, plain torch elsewhere), ``"portable"`` (plain torch
            everywhere) or ``"triton"``. The masks are the same.
    """
    global _choice
    if name not in NAMES:
        raise ValueError(f"unknown kernels {name!r}; choose from {', '.join(NAMES)}")
    previous, _choice = _choice, name
    try:
        yield
    finally:
        _choice = previous


@functools.cache
def _load(name: str) -> Any:
    # Numba and Triton are slow to import, so each waits for its first use.
    return importlib.import_module(f"{__name__}.{name}")


def implementation(scores: Tensor, *others: Tensor) -> Any:
    """The fastest module that can take these tensors."""
    if _choice == "portable" or scores.dtype is not torch.float32 or not has_address(scores):
        return portable
    device = scores.device
    for tensor in others:
        if not has_address(tensor) or tensor.device != device:
            return portable
    if _choice == "triton":
        return _load("gpu")
    return _load("cpu") if scores.is_cpu else portable


def keep_top_k_eagerly(
    values: Tensor,
    scores: Tensor,
    competitors: Tensor | None,
    keep: Tensor | int,
    signed: bool,
    allocate: Allocate = torch.empty_like,
) -> Tensor:
    kernels = implementation(scores, values, scores if competitors is None else competitors)
    return kernels.keep_top_k(values, scores, competitors, keep, signed, allocate)


@torch.library.custom_op("torchprune_ds::keep_top_k", mutates_args=())
def _keep_top_k_op(
    values: Tensor, scores: Tensor, competitors: Tensor | None, keep: Tensor, signed: bool
) -> Tensor:
    return keep_top_k_eagerly(values, scores, competitors, keep, signed)


@_keep_top_k_op.register_fake
def _keep_top_k_shape(values: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(values)


def _keep_top_k_batched(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
    def member(index: int) -> list[Any]:
        return [a if d is None else a.select(d, index) for a, d in zip(args, dims, strict=True)]

    return torch.stack([_keep_top_k_op(*member(i)) for i in range(info.batch_size)]), 0


_keep_top_k_op.register_vmap(_keep_top_k_batched)


def keep_top_k(
    values: Tensor, scores: Tensor, competitors: Tensor | None, keep: Tensor | int, signed: bool
) -> Tensor:
    if is_plain_eager():
        return keep_top_k_eagerly(values, scores, competitors, keep, signed)
    if not isinstance(keep, Tensor):
        keep = torch.full((), keep, dtype=torch.int64, device=scores.device)
    rivals = None if competitors is None else competitors.detach()
    return _keep_top_k_op(values.detach(), scores.detach(), rivals, keep, signed)


def split_top_k(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    return implementation(*scores).split_top_k(scores, keep, signed)


def score_gradient(
    grad: Tensor, weight: Tensor, scores: Tensor, allocate: Allocate = torch.empty_like
) -> Tensor:
    # Only plain torch operations can be traced, or differentiated again.
    direct = is_plain_eager() and not torch.is_grad_enabled()
    kernels = implementation(scores, grad, weight) if direct else portable
    return kernels.score_gradient(grad, weight, scores, allocate)


def cpu_kernels(*tensors: Tensor) -> Any:
    """The CPU module, for its extras beyond the contract, or None if it cannot take `tensors`."""
    usable = _choice == "auto" and is_plain_eager()
    return _load("cpu") if usable and all(has_address(t) and t.is_cpu for t in tensors) else None


def update_scores(
    scores: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    average: Tensor,
    variance: Tensor,
    step: portable.ScoreStep,
    damping: portable.Damping | None,
) -> None:
    """The step of ``fit``'s optimizer. The implementations agree to within rounding."""
    kernels = cpu_kernels(scores, grad) or portable
    kernels.update_scores(scores, grad, weight, average, variance, step, damping)
