"""``layer.weight`` is computed at each read, so a write into it would vanish. This refuses it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

HARMLESS = {"requires_grad_", "detach_", "share_memory_"}


class _AnyTensor(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, thing: object) -> bool:
        # Or torch.testing would refuse to compare a masked weight with a Parameter.
        return isinstance(thing, Tensor)


class MaskedWeight(Tensor, metaclass=_AnyTensor):
    """W ⊙ H, or a view of it. Anything that is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        in_place = name.endswith("_") and not name.endswith("__") and name not in HARMLESS
        assigns = name == "__setitem__" or func == Tensor.data.__set__  # type: ignore[attr-defined]
        if type(first if in_place or assigns else kwargs.get("out")) is cls:
            raise RuntimeError(
                "a masked weight is computed at each read, so writing into it would be lost; "
                "assign to layer.weight, or call torchprune_ds.remove first"
            )
        if not set(types) <= {cls, Tensor}:
            return NotImplemented
        if name in ("__reduce_ex__", "__deepcopy__"):
            return func(first.as_subclass(Tensor), *args[1:])
        result = nn.Parameter.__torch_function__(func, types, args, kwargs)
        dense = type(result) is Tensor and result.layout == torch.strided and name != "as_subclass"
        if dense and type(first) is cls and result.untyped_storage() is first.untyped_storage():
            result.__class__ = cls
        return result

    def __setattr__(self, name: str, value: object) -> None:
        # This is how nn.Parameter adopts a subclass, and a parameter has to be writable.
        if name == "_is_param":
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            super().__setattr__(name, value)
