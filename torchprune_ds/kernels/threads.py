"""How many threads a Numba loop gets."""

import functools
import threading

import numba
import torch

# Below this many entries, a second thread costs more than it saves.
THREADED = 1 << 15


def threads_for(size: int) -> int:
    """Follow torch's count. It is 1 in a forked DataLoader worker, where OpenMP would hang."""
    return 1 if size < THREADED else _share_pool(torch.get_num_threads(), threading.get_ident())


@functools.lru_cache(maxsize=1)
def _share_pool(wanted: int, _thread: int) -> int:
    """Numba keeps a count for each Python thread, and asking for it is slow."""
    threads = min(wanted, _USABLE)
    if threads > 1:
        numba.set_num_threads(threads)
    return threads


def _start_pool() -> int:
    """Numba shares torch's pool through OpenMP. Its other pools would compete with torch's."""
    torch_threads = torch.get_num_threads()
    available = numba.get_num_threads()
    # Starting Numba's pool resets OpenMP's thread count, which is also torch's.
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    return available if numba.threading_layer() == "omp" else 1


# Now, since loading any threaded loop would start the pool.
_USABLE = _start_pool()
