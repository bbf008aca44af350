"""The Numba loop that keeps the largest few of every group of neighbouring scores.

It compares the scores with themselves shifted by each distance within a group. That reads memory
in order, and so vectorises, whichever axis the groups lie along.
"""

import numpy as np
from numba import carray

from . import Array, entry, inner, vectorised
from .parallel import Team, share_of, threaded
from .simd import MAGNITUDE, WORD, classify, pointer

CHUNK = 2048
# The address and number of the scores; a group's size; and the distance between its members.
Groups = tuple[int, int, int, int]


@inner
def _keys(groups: Groups, start: int, count: int) -> Array:
    return carray(pointer(groups[0] + 4 * start), count, np.int32)


@vectorised
def _add_wins(wins: Array, own: Array, other: Array, places: Array, shift: int, size: int) -> None:
    """`other` lies `shift` places later in the group, if the group reaches that far."""
    magnitude, wins_ties = np.int32(MAGNITUDE), np.int32(shift > 0)
    low, high = np.int32(-shift), np.int32(size - shift)
    for i in range(wins.size):
        lead = np.int32(np.int32(own[i] & magnitude) - np.int32(other[i] & magnitude))
        beats = np.int32(lead + wins_ties) > np.int32(0)
        wins[i] += np.int32(beats & (places[i] >= low) & (places[i] < high))


@inner
def _count_wins(groups: Groups, start: int, wins: Array, places: Array) -> None:
    """For each score from `start` on, how many of its group it is ahead of."""
    _, total, size, distance = groups
    wins[:] = 0
    for shift in range(1 - size, size):
        offset = shift * distance
        first, stop = max(-offset - start, 0), min(total - offset - start, wins.size)
        if shift and first < stop:
            own = _keys(groups, start + first, stop - first)
            other = _keys(groups, start + first + offset, stop - first)
            _add_wins(wins[first:stop], own, other, places[first:stop], shift, size)


@threaded
def _select(groups: Groups, keep: int, out: int, places: Array, scratch: Array, team: Team) -> None:
    address, total, size, distance = groups
    words, own = (total + WORD - 1) // WORD, scratch[team[0]]
    rows = carray(pointer(out), (2, words), np.int64)
    first, stop = share_of(total, CHUNK, team)
    for start in range(first, stop, CHUNK):
        wins = own[: min(CHUNK, stop - start)]
        _count_wins(groups, start, wins, places[start % (size * distance) :])
        for i in range(0, wins.size, WORD):
            left, word, zero = wins.size - i, (start + i) // WORD, np.int32(0)
            counts = np.int64(wins.ctypes.data) + 4 * i
            rows[0, word] = classify(counts, left, False, zero, np.int32(size - 1 - keep))[0]
            _, _, rows[1, word], broken = classify(
                address + 4 * (start + i), left, False, zero, zero
            )
            own[CHUNK] |= broken != 0


@entry
def select_in_groups(groups: Groups, keep: int, out: int, threads: int) -> bool:
    """Write the selection to `out`, and return whether every score is finite."""
    _, _, size, distance = groups
    # Each entry's place in its group, for a chunk that begins anywhere.
    places = np.empty(size * distance + CHUNK, np.int32)
    for run, start in enumerate(range(0, places.size, distance)):
        places[start : start + distance] = run % size
    # For each thread: the wins, and a flag on a cache line of its own.
    scratch = np.zeros((threads, CHUNK + WORD), np.int32)
    _select((groups, keep, out, places, scratch), threads)
    return not scratch[:, CHUNK].any()
