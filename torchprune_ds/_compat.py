"""Torch's private names. Check this file first against a new torch release.

Where a slower stand-in exists, it serves a torch that lacks the name.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

# Through this library the loader finds those that torch depends on.
TORCH_LIBRARY: str = torch._C.__file__


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition.is_meta and not condition:
        raise RuntimeError(message)


assert_on_device: Callable[[Tensor, str], None] = getattr(torch, "_assert_async", _assert_on_host)
inside_torch_func: Callable[[], bool] = getattr(
    torch._C, "_are_functorch_transforms_active", lambda: True
)
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass


def parametrize_cache() -> dict[Any, Any] | None:
    """What ``parametrize.cached`` holds, or None outside it."""
    return parametrize._cache if getattr(parametrize, "_cache_enabled", 0) else None


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def pruning_hooks(module: nn.Module) -> dict[str, prune.BasePruningMethod]:
    """The hooks that ``prune.is_pruned`` and ``prune.remove`` look for, by tensor name."""
    hooks = module._forward_pre_hooks.values()
    return {h._tensor_name: h for h in hooks if isinstance(h, prune.BasePruningMethod)}


def drop_pre_hook(module: nn.Module, hook: object) -> None:
    for key in [key for key, other in module._forward_pre_hooks.items() if other is hook]:
        del module._forward_pre_hooks[key]


def drop_forward_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()


def refresh_weight_lists(module: nn.Module) -> None:
    """Recurrent layers keep a list of their weights beside the parameters."""
    if isinstance(module, nn.RNNBase):
        with torch.no_grad():
            module._init_flat_weights()


def detach_weight_lists(state: dict[str, Any]) -> None:
    """In that list, masked weights belong to a graph and cannot be copied. A call rebuilds them."""
    if weights := state.get("_flat_weights"):
        state["_flat_weights"] = [w if w is None or w.is_leaf else w.detach() for w in weights]


def schema_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments in order and by name, with defaults. With no schema they are numbered."""
    if (schema := getattr(operator, "_schema", None)) is None:
        return {str(place): value for place, value in enumerate([*args, *kwargs.values()])}
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def unwrap(model: nn.Module) -> nn.Module:
    """The user's model inside ``torch.compile`` and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def plain_name(name: str) -> str:
    """A dotted name without the levels that compiling or checkpointing a submodule inserts."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


class _LikeTensor(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        # ``torch.testing`` compares two tensors only if one is an instance of the other's class.
        return isinstance(instance, Tensor)

    def __eq__(cls, other: object) -> bool:
        # A compiled function takes only inputs whose class is in a list of torch's own.
        return other is cls or other is Tensor

    __hash__ = type.__hash__


class PassesForTensor(Tensor, metaclass=_LikeTensor):
    """A subclass that is welcome where torch asks for the exact class. Test for it with ``is``."""

    def __setattr__(self, name: str, value: Any) -> None:
        # ``nn.Parameter`` flags a subclass where it would convert a plain tensor.
        if name == "_is_param":
            name, value = "__class__", nn.Parameter
        super().__setattr__(name, value)

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)


class NamedPruningHook(prune.PruningContainer):
    """A hook that does nothing, and that torch's pruning finds under `name`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._tensor_name = self.name = name

    def __call__(self, module: nn.Module, inputs: object) -> None:
        """The parametrization does the masking."""


class KeepsDtypes(nn.Module):
    """A module that follows its model to any device or layout, but ignores casts."""

    def reset_parameters(self) -> None:
        """Called after ``to_empty`` has taken the module off the meta device."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype == tensor.dtype:
                return converted
            if converted.shape != tensor.shape or converted.stride() == tensor.stride():
                return tensor.to(converted.device)
            return torch.empty_like(converted, dtype=tensor.dtype).copy_(tensor)

        was_meta = any(tensor.is_meta for tensor in self.parameters())
        super()._apply(convert, recurse)
        if was_meta and not any(tensor.is_meta for tensor in self.parameters()):
            self.reset_parameters()
        return self
