"""``layer.weight`` is computed at each read, so a write into it would vanish. This refuses it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import PassesForTensor, inside_torch_func, without_subclass_hooks

_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__ipow__", "__imod__"}
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__
# These end in an underscore, but leave the values alone.
_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}


class MaskedWeight(PassesForTensor):  # type: ignore[metaclass]
    """Its views and its ``data`` refuse writes too. Every other result is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with without_subclass_hooks():
            first = args[0] if args else kwargs.get("tensor")
            if _holds_one(kwargs.get("out")) or (_holds_one(first) and _writes(func)):
                raise RuntimeError(
                    "a masked weight is computed at each read, so writing into it would be lost; "
                    "assign to layer.weight, or call torchprune_ds.remove first"
                )
            result = func(*args, **kwargs)
            if type(first) is MaskedWeight and not inside_torch_func():
                for part in result if isinstance(result, tuple) else [result]:
                    if type(part) is Tensor and _is_view(part, first):
                        refuse_writes(part)
            return result


def _holds_one(value: object) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return any(type(part) is MaskedWeight for part in parts)


def _writes(func: Callable[..., Any]) -> bool:
    name = getattr(func, "__name__", "")
    if name.endswith("__"):
        return name in _OPERATORS or func == _SET_DATA
    return name.endswith("_") and name not in _HARMLESS


def _is_view(result: Tensor, of: Tensor) -> bool:
    return result.layout == torch.strided and result.untyped_storage() is of.untyped_storage()


def refuse_writes(tensor: Tensor) -> None:
    if type(tensor) is Tensor and not inside_torch_func():
        tensor.__class__ = MaskedWeight
