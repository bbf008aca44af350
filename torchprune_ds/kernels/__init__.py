"""The kernels of ``contract.py`` as torch operators, and the choice of their implementation.

Torch's dispatcher shows each call to compilers, tracers and transforms, and hands the
implementations only plain tensors, whose memory they can read.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from . import portable, threads
from .bits import in_bit_order, row_bytes
from .contract import Kernels

NAMES = ("auto", "portable", "triton")
_choice = "auto"
threads.watch_for_forks()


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
def _load(name: str) -> Kernels:
    # Numba and Triton are slow to import, so each waits for its first use.
    if name == "cpu" and importlib.import_module("numba").config.DISABLE_JIT:
        return portable
    return cast(Kernels, importlib.import_module(f"{__name__}.{name}"))


def implementation(tensor: Tensor) -> Kernels:
    if _choice == "auto" and tensor.is_cpu:
        return _load("cpu")
    return _load("gpu") if _choice == "triton" else portable


_library = torch.library.Library("torchprune_ds", "DEF")


def _operator(
    schema: str, run: Callable[..., Tensor], empty: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Register `run`. Its result has no gradient, and the shape and layout of `empty`'s."""

    def one_by_one(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        if name == "split":
            raise RuntimeError(
                "a global amount cannot rank scores that vmap has batched; "
                "use double_score without an amount, or edge_popup"
            )
        pairs = list(zip(args, dims, strict=True))
        calls = ([a if d is None else a.select(d, i) for a, d in pairs] for i in range(info[0]))
        return torch.stack([operator(*call) for call in calls]), 0

    name = _library.define(f"{schema} -> Tensor")
    operator = getattr(torch.ops.torchprune_ds, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(operator, empty, lib=_library)
    torch.library.register_vmap(operator, one_by_one, lib=_library)
    return operator


# An operator's argument is a number or a tensor, and `keep` can be either.
_select_number, _select_tensor = (
    _operator(
        f"{name}(Tensor scores, Tensor? competitors, {kind} keep, bool signed, bool channels_last)",
        lambda scores, *rest: implementation(scores).select(scores, *rest),
        lambda scores, *_: scores.new_empty(2 * row_bytes(scores.numel()), dtype=torch.uint8),
    )
    for name, kind in (("select", "SymInt"), ("select_share", "Tensor"))
)


def select(
    scores: Tensor,
    competitors: Tensor | None,
    keep: Tensor | int,
    signed: bool,
    channels_last: bool,
) -> Tensor:
    operator = _select_number if isinstance(keep, int) else _select_tensor
    return operator(scores, competitors, keep, signed, channels_last)


def _split(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    together = len({tensor.device for tensor in scores}) == 1
    return (implementation(scores[0]) if together else portable).split(scores, keep, signed)


split: Callable[[Sequence[Tensor], int, bool], Tensor] = _operator(
    "split(Tensor[] scores, SymInt keep, bool signed)",
    _split,
    lambda scores, *_: scores[0].new_empty(len(scores), dtype=torch.int64),
)
apply: Callable[[Tensor, Tensor, bool], Tensor] = _operator(
    "apply(Tensor values, Tensor bits, bool channels_last)",
    lambda values, *rest: implementation(values).apply(values, *rest),
    lambda values, *_: torch.empty_like(values),
)
score_gradient: Callable[[Tensor, Tensor, Tensor, bool], Tensor] = _operator(
    "score_gradient(Tensor grad, Tensor weight, Tensor selection, bool channels_last)",
    lambda grad, *rest: implementation(grad).score_gradient(grad, *rest),
    lambda grad, _, __, last: in_bit_order(grad.new_empty(grad.shape, dtype=torch.float32), last),
)
