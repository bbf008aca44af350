"""How many of torch's own OpenMP threads a CPU loop gets. The loops start no pool of their own."""

import ctypes
import os

import torch

from .._compat import TORCH_LIBRARY

# Below this many entries, a second thread costs more than it saves.
THREADED = 1 << 15

_library = ctypes.CDLL(TORCH_LIBRARY)
# The address of each function, or None where torch's runtime lacks it, as on Windows.
OPENMP = {
    name: ctypes.cast(getattr(_library, name, 0), ctypes.c_void_p).value
    for name in ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
}
_usable = all(OPENMP.values())
if hasattr(os, "register_at_fork"):
    # A forked child inherits no threads, and OpenMP would wait for them.
    os.register_at_fork(after_in_child=lambda: globals().update(_usable=False))


def threads_for(size: int) -> int:
    return torch.get_num_threads() if size >= THREADED and _usable else 1
