"""The kernels of ``contract.py``, and the one place where a call finds its implementation.

Each is a torch operator too. A call goes through torch's dispatcher if a compiler, tracer or
transform has to see it, or if a tensor's values do not simply lie in its memory.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._compat import inside_torch_func
from . import portable, threads  # noqa: F401 (it has to see any fork)
from .bits import in_bit_order, row_bytes
from .contract import Count, Kernels

NAMES = ("auto", "portable", "triton")
_PLAIN = Tensor, nn.Parameter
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
def _load(name: str) -> Kernels:
    # Numba and Triton are slow to import, so each waits for its first use.
    if name == "cpu" and importlib.import_module("numba").config.DISABLE_JIT:
        return portable
    return cast(Kernels, importlib.import_module(f"{__name__}.{name}"))


def implementation(tensor: Tensor) -> Kernels:
    if _choice == "auto" and tensor.is_cpu:
        return _load("cpu")
    return _load("gpu") if _choice == "triton" else portable


def _needs_dispatcher(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or inside_torch_func():
        return True
    # The import is slow, and nothing can be traced before someone has made it.
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if tracer is not None and tracer.get_proxy_mode() is not None:
        return True
    try:
        for t in tensors:
            if t is not None and (type(t) not in _PLAIN or t.is_neg() or not t.data_ptr()):
                return True
    except RuntimeError:  # It has no storage.
        return True
    return False


def select(
    scores: Tensor, competitors: Tensor | None, keep: Count, signed: bool, channels_last: bool
) -> Tensor:
    if not _needs_dispatcher(scores, competitors):
        return implementation(scores).select(scores, competitors, keep, signed, channels_last)
    if not isinstance(keep, Tensor):
        keep = scores.new_full((), keep, dtype=torch.int64)
    return _operators.select(scores, competitors, keep, signed, channels_last)


def select_in_groups(
    scores: Tensor, keep: int, size: int, axis: int, channels_last: bool
) -> Tensor:
    kernels = _operators if _needs_dispatcher(scores) else implementation(scores)
    return kernels.select_in_groups(scores, keep, size, axis, channels_last)


def split(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    return (_operators.split if _needs_dispatcher(*scores) else _split)(scores, keep, signed)


def apply(values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
    kernels = _operators if _needs_dispatcher(values, bits) else implementation(values)
    return kernels.apply(values, bits, channels_last)


def score_gradient(grad: Tensor, weight: Tensor, selection: Tensor, channels_last: bool) -> Tensor:
    kernels = _operators if _needs_dispatcher(grad, weight) else implementation(grad)
    return kernels.score_gradient(grad, weight, selection, channels_last)


def _split(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    together = len({tensor.device for tensor in scores}) == 1
    return (implementation(scores[0]) if together else portable).split(scores, keep, signed)


def _register(schema: str, empty: Callable[..., Tensor]) -> None:
    """The operator's result has no gradient, and the shape and layout of `empty`'s."""

    def run(first: Any, *rest: Any) -> Tensor:
        return (_split if name == "split" else getattr(implementation(first), name))(first, *rest)

    def one_by_one(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        if name == "split":
            raise RuntimeError(
                "a global amount cannot rank scores that vmap has batched; "
                "use double_score without an amount, or edge_popup"
            )
        pairs, count = list(zip(args, dims, strict=True)), info.batch_size
        calls = ([a if d is None else a.select(d, i) for a, d in pairs] for i in range(count))
        return torch.stack([operator(*call) for call in calls]), 0

    name = _library.define(f"{schema} -> Tensor")
    operator = getattr(_operators, name).default
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(operator, empty, lib=_library)
    torch.library.register_vmap(operator, one_by_one, lib=_library)


_library = torch.library.Library("torchprune_ds", "DEF")
_operators = cast(Kernels, torch.ops.torchprune_ds)
for _schema in (
    "select(Tensor scores, Tensor? competitors, Tensor keep, bool signed, bool channels_last)",
    "select_in_groups(Tensor scores, int keep, int size, int axis, bool channels_last)",
):
    _register(_schema, lambda s, *_: s.new_empty(2 * row_bytes(s.numel()), dtype=torch.uint8))
_register(
    "split(Tensor[] scores, SymInt keep, bool signed)",
    lambda scores, *_: scores[0].new_empty(len(scores), dtype=torch.int64),
)
_register(
    "apply(Tensor values, Tensor bits, bool channels_last)",
    lambda values, *_: torch.empty_like(values),
)
_register(
    "score_gradient(Tensor grad, Tensor weight, Tensor selection, bool channels_last)",
    lambda grad, _, __, last: in_bit_order(grad.new_empty(grad.shape, dtype=torch.float32), last),
)
