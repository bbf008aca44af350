"""The class of a masked module.

The class that ``parametrize`` generates is shared between deep copies, caches under its first
owner's id whatever the grad mode, and refuses pickling. ``parametrize`` works with this one too.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from .._compat import detach_weight_lists, parametrize_cache
from ..masking.base import Masking
from .read_only import refuse_writes
from .targets import Site

# By module, name, grad mode and inference mode.
Cache = dict[tuple[int, str, bool, bool], Tensor]


class _ThreadState(threading.local):
    cache: Cache | None = None


_this_thread = _ThreadState()


@contextlib.contextmanager
def masking_once() -> Iterator[None]:
    """``parametrize.cached`` for this thread alone, so that no other is served stale weights."""
    outer = _this_thread.cache
    _this_thread.cache = {} if outer is None else outer
    try:
        yield
    finally:
        _this_thread.cache = outer


def weight_cache() -> Cache | None:
    shared = parametrize_cache()
    return _this_thread.cache if shared is None else shared


class Chain(parametrize.ParametrizationList):
    """Torch's list, less a search for its entries that takes longer than masking a small tensor."""

    def forward(self) -> Tensor:
        if not self.is_tensor:
            return super().forward()
        value = self.original
        for parametrization in self:
            value = parametrization(value)
        return value


def give_own_class(module: nn.Module) -> None:
    if parametrize.is_parametrized(module):
        module.__class__ = own_class(type(module))


def own_class(generated: type) -> type:
    """Our stand-in for a class that ``parametrize`` generated, or for another of ours."""
    return _new_class(generated.__bases__[0], _names_in(generated))


def _names_in(generated: type) -> list[str]:
    return [name for name, member in vars(generated).items() if isinstance(member, property)]


def new_parametrized(plain: type[nn.Module], names: list[str]) -> nn.Module:
    """An empty module for a copy or a pickle to fill."""
    return object.__new__(_new_class(plain, names))


def _new_class(plain: type[nn.Module], names: list[str]) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        _, _, state, *rest = cast(tuple[Any, ...], plain.__reduce_ex__(self, 2))
        detach_weight_lists(state)
        return (new_parametrized, (plain, _names_in(type(self))), state, *rest)

    def load(self: Any, state: MutableMapping[str, Any], prefix: str, *args: Any) -> None:
        for name, chain in self.parametrizations.items():
            if prefix + name in state and chain.is_tensor:
                key = f"{prefix}parametrizations.{name}.original"
                if key not in state:
                    Site(self, name).note(reloaded=True)
                state.setdefault(key, state.pop(prefix + name))
        plain._load_from_state_dict(self, state, prefix, *args)

    def refuse_scripting(self: nn.Module) -> None:
        raise RuntimeError("TorchScript cannot compile a mask; call torchprune_ds.remove first")

    members: dict[str, Any] = {name: _parametrized_property(name) for name in names}
    members.update({name + "_mask": _NoTorchMask(name) for name in names})
    members.update(__reduce_ex__=reduce, _load_from_state_dict=load, __module__=plain.__module__)
    members["__prepare_scriptable__"] = refuse_scripting
    if issubclass(plain, nn.RNNBase | nn.MultiheadAttention):
        members["forward"] = _reading_once(plain.forward)
    return type(f"Parametrized{plain.__name__}", (plain,), members)


@functools.cache
def _parametrized_property(name: str) -> property:
    def read(module: Any) -> Any:
        chain = module.parametrizations[name]
        if torch.compiler.is_compiling():
            return chain()
        if (cache := weight_cache()) is None:
            value = chain()
            # A layer's own forward pass may do as it likes with the result.
            if sys._getframe(1).f_code.co_name != "forward" and isinstance(chain[-1], Masking):
                refuse_writes(value)
            return value
        key = id(module), name, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if key not in cache:
            cache[key] = chain()
        return cache[key]

    def write(module: Any, value: Tensor) -> None:
        module.parametrizations[name].right_inverse(value)

    return property(read, write)


def cannot_prune(site: Site) -> RuntimeError:
    return RuntimeError(
        f"{site} has a live mask, which torch's pruning cannot build on; "
        "call torchprune_ds.to_prune(model) first"
    )


class _NoTorchMask:
    """``weight_mask``, which is missing for every caller but ``prune.global_unstructured``.

    That asks each tensor for it before it prunes the first, so here it can still be refused whole.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, owner: type) -> None:
        asked_by_torch = sys._getframe(1).f_globals is vars(prune)
        if asked_by_torch and module is not None and Site(module, self.name).masking is not None:
            raise cannot_prune(Site(module, self.name))
        raise AttributeError(self.name + "_mask")


def _reading_once(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Mask each weight once for a layer whose forward reads it several times."""

    @functools.wraps(forward)
    def cached_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        with masking_once():
            return forward(self, *args, **kwargs)

    return cached_forward
