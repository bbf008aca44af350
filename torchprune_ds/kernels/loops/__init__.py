"""The Numba loops behind the CPU kernels, and how they are compiled and cached.

Tensors arrive as addresses: ``Tensor.numpy`` is slower and stops FSDP from freeing the storage.
"""

import functools
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

Array = np.ndarray[Any, Any]

# Numba's cache watches a function's own file alone, though the machine code includes its callees.
_DIGEST = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
_compile = functools.partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


def _cache_folder() -> str:
    """Never Numba's default, inside the package: that would outlive an uninstall."""
    folder = Path(numba.config.CACHE_DIR or torch.hub.get_dir(), "torchprune_ds")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return ""
    return str(folder)


def entry(loop: Callable[..., Any]) -> Callable[..., Any]:
    """A loop that Python calls. It is cached until any file of this package changes."""
    loop.__qualname__ += f"_{_DIGEST:x}"
    # Numba reads the folder when it wraps a function, and has no argument for it.
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
    try:
        return _compile(cache=bool(numba.config.CACHE_DIR))(loop)
    finally:
        numba.config.CACHE_DIR = usual


# These are compiled as part of an entry.
inner = _compile(no_cpython_wrapper=True)
vectorised = _compile(no_cpython_wrapper=True, fastmath={"reassoc", "contract", "nsz"})
