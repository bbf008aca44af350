"""Numba loops that apply the bits of a selection, to the weights and to their gradient."""

import numpy as np
from numba import carray

from . import entry, inlined
from .parallel import Team, share_of, threaded
from .simd import (
    LANES,
    WORD,
    Floats,
    copy_flagged,
    load,
    load_bfloat16,
    load_word,
    negate_flagged,
    pointer,
    prefetch,
    store,
)

# Floats in memory: their address, and the bytes of each. Two bytes mean bfloat16.
Source = tuple[int, int]


@inlined
def read(source: Source, position: int, left: int) -> Floats:
    address = source[0] + source[1] * position
    prefetch(address)
    return load(address, left) if source[1] == 4 else load_bfloat16(address, left)


@threaded
def _keep(values: int, bits: int, out: int, itemsize: int, size: int, team: Team) -> None:
    first, stop = share_of(size, WORD, team)
    for start in range(first, stop, WORD):
        word, offset = load_word(bits + (start >> 3), size - start), itemsize * start
        copy_flagged(out + offset, size - start, word, values + offset, itemsize)


@entry
def keep_bits(values: int, bits: int, out: int, itemsize: int, size: int, threads: int) -> None:
    """Copy to `out` the entries whose bit is set, and zero the rest."""
    _keep((values, bits, out, itemsize, size), threads)


@threaded
def _multiply(grad: Source, weight: Source, signs: int, out: int, size: int, team: Team) -> None:
    first, stop = share_of(size, WORD, team)
    for start in range(first, stop, LANES):
        product = read(grad, start, size - start) * read(weight, start, size - start)
        flags = carray(pointer(signs + (start >> 3)), 1, np.uint16)[0]
        prefetch(out + 4 * start)
        store(out + 4 * start, size - start, negate_flagged(flags, product))


@entry
def score_gradient(
    grad: Source, weight: Source, signs: int, out: int, size: int, threads: int
) -> None:
    """Write ``grad * weight`` to `out`, negated where a bit at `signs` is set."""
    _multiply((grad, weight, signs, out, size), threads)
