"""Every use of torch's private names. Check this file first against a new torch release."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

# --- Tensors and execution modes ---

assert_async = torch._assert_async
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
copy_each = torch._foreach_copy_
# Unlike torch.compiler.disable, this leaves the compiler unimported until the first call.
never_compiled = torch._disable_dynamo
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_plain_eager() -> bool:
    """Whether no compiler, tracer or transform needs to see the operations that run now."""
    return not (_is_compiling() or _is_transforming() or _dispatch_modes() or _is_tracing())


def metadata_guard(*tensors: Tensor) -> Callable[..., bool]:
    """One quick call that tells whether tensors have the class, dtype, device and strides of these.

    It must be given as many, each once. A guard of no tensors accepts nothing.
    """
    if not tensors:
        return lambda *_: False
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    guard = torch._C._dynamo.guards.TensorGuards
    return guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def apply_directly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` for plain eager mode, without binding its signature at each call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@contextlib.contextmanager
def outside_transforms(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Step out of ``torch.func``'s transforms, and yield what `tensors` wrap."""
    with torch._C._DisableFuncTorch():
        yield [torch.func.debug_unwrap(tensor) for tensor in tensors]


# --- Memory, and who else can reach it ---


def _storage_offset_address(tensor: Tensor) -> int:
    start = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return start and start + tensor.storage_offset() * tensor.element_size()


# Unlike data_ptr, this is no request to write. Older releases of torch lack the method.
readable_address = getattr(Tensor, "const_data_ptr", _storage_offset_address)
_PLAIN_TYPES = Tensor, nn.Parameter


def address_of(tensor: Tensor) -> int:
    """Where to read the values of `tensor`, or 0 if they do not lie in memory as they are."""
    if type(tensor) not in _PLAIN_TYPES or tensor.is_neg():
        return 0
    try:
        return readable_address(tensor)
    except RuntimeError:  # It has no storage.
        return 0


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether `tensor` fills its storage, which NumPy, files and other processes do not share."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes and not storage.is_shared()


def _storage_users(tensor: Tensor) -> int:
    in_python = sys.getrefcount(tensor.untyped_storage())
    return in_python + torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


_SOLE_USER = _storage_users(torch.empty(0, device="cpu"))


def other_storage_users(tensor: Tensor) -> int:
    return _storage_users(tensor) - _SOLE_USER


def references(tensor: Any) -> tuple[int, ...]:
    """Every count of references through which the memory of `tensor` can be reached."""
    counts = sys.getrefcount(tensor), tensor._use_count(), _storage_users(tensor)
    base = tensor._base
    return counts if base is None else (*counts, sys.getrefcount(base), base._use_count())


def can_watch(tensor: Any) -> bool:
    """Whether no alias, such as one exported through DLPack, may hold its address already."""
    alone = tensor._use_count() == 1 and other_storage_users(tensor) == 0
    return alone and not tensor.requires_grad and owns_its_memory(tensor)


def watch_for_writes(tensor: Tensor) -> bool:
    """Make `is_unwritten` true until something asks for a writable address, if that can be done.

    A lazy clone marks the storage as copy-on-write. With the clone gone, the first such request
    takes the mark off again and copies nothing.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # Pinned memory, or another allocator's.
        return False
    return True


is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]


# --- The tables inside a module ---


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def pruning_hooks(module: nn.Module) -> dict[str, prune.BasePruningMethod]:
    """The hooks that ``prune.is_pruned`` and ``prune.remove`` look for, by tensor name."""
    hooks = module._forward_pre_hooks.values()
    return {h._tensor_name: h for h in hooks if isinstance(h, prune.BasePruningMethod)}


def drop_pre_hook(module: nn.Module, hook: object) -> None:
    for key in [key for key, other in module._forward_pre_hooks.items() if other is hook]:
        del module._forward_pre_hooks[key]


def refresh_weight_lists(module: nn.Module) -> None:
    """Recurrent layers keep a list of their weights beside the parameters."""
    if isinstance(module, nn.RNNBase):
        with torch.no_grad():
            module._init_flat_weights()


def unwrap(model: nn.Module) -> nn.Module:
    """The user's model inside ``torch.compile`` and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def plain_name(name: str) -> str:
    """A dotted name without the levels that compiling or checkpointing a submodule inserts."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


class NamedPruningHook(prune.PruningContainer):
    """A pruning hook that torch finds under `name`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._tensor_name = self.name = name


class KeepsDtypes(nn.Module):
    """A module that follows its model to any device or layout, but ignores casts."""

    def unordered(self) -> Tensor | None:
        """A tensor whose order means nothing, and so keeps its layout too."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if tensor is self.unordered() and converted.stride() != tensor.stride():
                return tensor.to(converted.device)
            if converted.dtype == tensor.dtype:
                return converted
            if converted.shape != tensor.shape or converted.stride() == tensor.stride():
                return tensor.to(converted.device)
            return torch.empty_like(converted, dtype=tensor.dtype).copy_(tensor)

        return super()._apply(convert, recurse)


# --- The class of a parametrized module ---


class _ThreadState(threading.local):
    cache: dict[Any, Tensor] | None = None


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


def give_own_class(module: nn.Module) -> None:
    """Replace the class that ``parametrize`` generated by one that is safe to copy.

    Torch's class is shared between deep copies, caches under the first owner's id whatever the
    grad mode, and refuses pickling. ``parametrize`` goes on working with this one.
    """
    if parametrize.is_parametrized(module):
        plain = parametrize.type_before_parametrizations(module)
        module.__class__ = _parametrized_class(plain, _parametrized_names(module))


def drop_parametrization(module: nn.Module, name: str, index: int) -> None:
    """Take one entry off the parametrizations of a tensor, and leave its original as it is."""
    give_own_class(module)
    chain = module._modules["parametrizations"]._modules[name]  # type: ignore[union-attr]
    assert isinstance(chain, parametrize.ParametrizationList)
    if len(chain) > 1:
        del chain[index]
    else:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)


def _parametrized_names(module: Any) -> list[str]:
    return list(module.parametrizations)


def _parametrized_class(plain: Any, names: list[str]) -> Any:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        _, _, state, *rest = plain.__reduce_ex__(self, 2)
        if isinstance(self, nn.RNNBase):
            # Masked weights belong to a graph and cannot be copied. The next call rebuilds them.
            state["_flat_weights"] = [
                w if w is None or w.is_leaf else w.detach() for w in state["_flat_weights"]
            ]
        return (new_parametrized, (plain, _parametrized_names(self)), state, *rest)

    def load(self: Any, state: MutableMapping[str, Any], prefix: str, *args: Any) -> None:
        for name, chain in self.parametrizations.items():
            if prefix + name in state and chain.is_tensor:
                key = f"{prefix}parametrizations.{name}.original"
                state.setdefault(key, state.pop(prefix + name))
        plain._load_from_state_dict(self, state, prefix, *args)

    def refuse_scripting(self: nn.Module) -> None:
        raise RuntimeError("TorchScript cannot compile a mask; call torchprune_ds.remove first")

    members: dict[str, Any] = {name: _parametrized_property(name) for name in names}
    members.update(__reduce_ex__=reduce, _load_from_state_dict=load, __module__=plain.__module__)
    members["__prepare_scriptable__"] = refuse_scripting
    if issubclass(plain, nn.RNNBase | nn.MultiheadAttention):
        members["forward"] = _reading_once(plain.forward)
    return type(f"Parametrized{plain.__name__}", (plain,), members)


def new_parametrized(plain: type, names: list[str]) -> Any:
    """An empty module for a copy or a pickle to fill."""
    return object.__new__(_parametrized_class(plain, names))


@functools.cache
def _parametrized_property(name: str) -> property:
    def compute(module: Any) -> Any:
        chain = module._modules["parametrizations"]._modules[name]
        if len(chain._modules) == 1 and "original" in chain._parameters:
            # The list's forward and the module's call take longer than masking a small tensor.
            only, original = chain._modules["0"], chain._parameters["original"]
            hooked = only._forward_pre_hooks or only._forward_hooks or only._backward_hooks
            return only(original) if hooked or only._backward_pre_hooks else only.forward(original)
        return chain()

    def read(module: Any) -> Any:
        if torch.compiler.is_compiling():
            return compute(module)
        cache: Any = parametrize._cache if parametrize._cache_enabled else _this_thread.cache
        if cache is None:
            return compute(module)
        key = id(module), name, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if key not in cache:
            cache[key] = compute(module)
        return cache[key]

    def write(module: Any, value: Tensor) -> None:
        module.parametrizations[name].right_inverse(value)

    return property(read, write)


def _reading_once(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Mask each weight once for a layer whose forward reads it several times."""

    @functools.wraps(forward)
    def cached_forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(self, *args, **kwargs)
        with masking_once():
            return forward(self, *args, **kwargs)

    return cached_forward
