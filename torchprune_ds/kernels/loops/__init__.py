"""The Numba loops behind the CPU kernels, and how they are compiled and cached.

Tensors arrive as addresses: ``Tensor.numpy`` is slower and stops FSDP from freeing the storage.
"""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

Array = np.ndarray[Any, Any]

# Numba's cache watches a function's own file alone, though the machine code includes its callees.
_DIGEST = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
_compile = functools.partial(njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


def entry(loop: Callable[..., Any]) -> Any:
    """A loop that Python calls. It is cached until any file of this package changes."""
    loop.__qualname__ += f"_{_DIGEST:x}"
    return _compile(cache=True)(loop)


# These are compiled as part of an entry.
inner = _compile(no_cpython_wrapper=True)
inlined = _compile(no_cpython_wrapper=True, forceinline=True)
threaded = _compile(no_cpython_wrapper=True, parallel=True)
