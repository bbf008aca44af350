"""Facts about a frozen tensor, which are kept until anything asks to write to its memory.

A version counter would not do, since ``.data``, NumPy and fused optimizers write without it.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from ..torch_internals import can_watch, is_unwritten, watch_for_writes

Fact = TypeVar("Fact")

# By address, so that tensors that share their memory cannot hide a write from each other.
_facts: dict[int, tuple[Any, ...]] = {}
_lock = threading.Lock()


def known(
    tensor: Tensor, address: int, size: int, examine: Callable[[int, int], Fact]
) -> Fact | None:
    """``examine(address, size)`` for a dense float32 tensor, or None if it could change unseen.

    A false result is not kept, and leaves the tensor unwatched.
    """
    entry = is_unwritten(tensor) and _facts.get(address)
    if entry and entry[0] is examine and entry[1] == size:
        return entry[2]
    with _lock:
        _facts.pop(address, None)
        fact = examine(address, size) if can_watch(tensor) else None
        if fact and watch_for_writes(tensor):
            cleanup = weakref.ref(tensor.untyped_storage(), lambda _: _facts.pop(address, None))
            _facts[address] = examine, size, fact, cleanup
        return fact
