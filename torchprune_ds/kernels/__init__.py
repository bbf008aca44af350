"""One contract with three implementations that agree bit for bit.

``keep_top_k(values, scores, competitors, keep, signed)``
    `values`, zeroed wherever `scores` is not among the `keep` largest of scores and competitors.
``split_top_k(scores, keep, signed)``
    How many of the `keep` largest entries of several tensors lie in each.
``score_gradient(grad, weight, scores)``
    ``grad * weight * sign(scores)``, with sign(0) = +1.

Magnitudes are ranked unless `signed`. Among equals the earlier tensor wins, then the lower flat
index. Scores are float32 or float64, and a non-finite one is an error. Callers check the shapes.

The CPU also has faster versions of three jobs: a selection that serves a forward pass and then its
backward pass, applying a packed mask, and the update in ``fit``.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import address_of, is_plain_eager
from . import portable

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
    if _choice == "portable" or scores.dtype is not torch.float32 or not address_of(scores):
        return portable
    device = scores.device
    for tensor in others:
        if not address_of(tensor) or tensor.device != device:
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
) -> Tensor:
    rivals = scores if competitors is None else competitors
    kernels = implementation(scores, values, rivals) if rivals.dtype is scores.dtype else portable
    return kernels.keep_top_k(values, scores, competitors, keep, signed)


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


def score_gradient(grad: Tensor, weight: Tensor, scores: Tensor) -> Tensor:
    # Only plain torch operations can be traced, or differentiated again.
    direct = is_plain_eager() and not torch.is_grad_enabled()
    kernels = implementation(scores, grad, weight) if direct else portable
    return kernels.score_gradient(grad, weight, scores)


def is_automatic() -> bool:
    return _choice == "auto"


def cpu_masker(weight: Tensor, *ranked: Tensor) -> Any:
    """A ``cpu.Masker`` for a weight, its scores and any competitors, if there can be one."""
    cpu = cpu_kernels(weight, *ranked)
    usable = cpu and all(tensor.dtype is torch.float32 for tensor in ranked)
    return cpu.masker_for(weight, *ranked) if usable else None


def cpu_kernels(*tensors: Tensor) -> Any:
    """The CPU module, for its extras, or None if it cannot take `tensors`. For plain eager mode."""
    for tensor in tensors:
        if not (tensor.is_cpu and address_of(tensor)):
            return None
    return _load("cpu") if is_automatic() else None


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
    kernels = (is_plain_eager() and cpu_kernels(scores, grad)) or portable
    kernels.update_scores(scores, grad, weight, average, variance, step, damping)
