"""Numba loops that apply the bits of a selection, to the weights and to their gradient."""

import numpy as np
from numba import carray, prange

from . import Array, entry, inlined, inner, threaded
from .simd import (
    LANES,
    MAGNITUDE,
    WORD,
    Floats,
    classify,
    copy_flagged,
    existing,
    fill_flagged,
    load,
    load_bfloat16,
    load_word,
    negate_flagged,
    pointer,
    prefetch,
    repeat,
    store,
)

# Numbers in memory: their address, the bytes of each, and 0. For numbers of one magnitude: the
# address of their sign bits, 0, and that magnitude.
Source = tuple[int, int, float]


@inlined
def read(source: Source, position: int, left: int) -> Floats:
    """The vector at `position`. Two bytes an entry mean bfloat16."""
    address, itemsize, magnitude = source
    if itemsize == 0:
        signs = carray(pointer(address + (position >> 3)), 1, np.uint32)[0]
        return negate_flagged(np.int64(signs) >> (position & 7), repeat(magnitude))
    address += itemsize * position
    prefetch(address)
    return load(address, left) if itemsize == 4 else load_bfloat16(address, left)


@entry
def pack_signs(values: int, size: int, words: Array) -> float:
    """The one magnitude that float32 `values` have, or 0. `words` get their signs."""
    key = carray(pointer(values), 1, np.int32)[0] & MAGNITUDE
    for start in range(0, size, WORD):
        _, equal, negative, _ = classify(values + 4 * start, size - start, False, key, key)
        if equal != existing(size - start):
            return 0.0
        words[start // WORD] = negative
    return abs(carray(pointer(values), 1, np.float32)[0])


@inner
def _share(size: int, index: int, parts: int) -> tuple[int, int]:
    """The first entry of a thread's share, and the end of it."""
    words = (size + WORD - 1) // WORD
    return WORD * (words * index // parts), min(WORD * (words * (index + 1) // parts), size)


@inner
def _keep_part(values: Source, bits: Array, out: int, size: int, index: int, parts: int) -> None:
    address, itemsize, magnitude = values
    first, stop = _share(size, index, parts)
    for start in range(first, stop, WORD):
        left = size - start
        word = load_word(np.int64(bits.ctypes.data) + (start >> 3), left)
        if itemsize:
            copy_flagged(out + itemsize * start, left, word, address + itemsize * start, itemsize)
        else:
            signs = load_word(address + (start >> 3), left)
            fill_flagged(out + 4 * start, left, word, signs, magnitude)


@threaded
def _keep_in_threads(values: Source, bits: Array, out: int, size: int, threads: int) -> None:
    for thread in prange(threads):
        _keep_part(values, bits, out, size, np.int64(thread), threads)


@entry
def keep_bits(values: Source, bits: Array, out: int, size: int, threads: int) -> None:
    """Copy to `out` the entries whose bit is set, and zero the rest."""
    if threads == 1:
        _keep_part(values, bits, out, size, np.int64(0), threads)
    else:
        _keep_in_threads(values, bits, out, size, threads)


@inner
def _gradient_part(
    grad: Source, weight: Source, bits: Array, out: int, size: int, index: int, parts: int
) -> None:
    first, stop = _share(size, index, parts)
    negative = bits[1].view(np.uint16)
    for start in range(first, stop, LANES):
        product = read(grad, start, size - start) * read(weight, start, size - start)
        flags = negative[np.uint64(start) // np.uint64(LANES)]
        prefetch(out + 4 * start)
        store(out + 4 * start, size - start, negate_flagged(flags, product))


@threaded
def _gradient_in_threads(
    grad: Source, weight: Source, bits: Array, out: int, size: int, threads: int
) -> None:
    for thread in prange(threads):
        _gradient_part(grad, weight, bits, out, size, np.int64(thread), threads)


@entry
def score_gradient(
    grad: Source, weight: Source, bits: Array, out: int, size: int, threads: int
) -> None:
    """Write ``grad * weight`` to `out`, negated where a bit of ``bits[1]`` is set."""
    if threads == 1:
        _gradient_part(grad, weight, bits, out, size, np.int64(0), threads)
    else:
        _gradient_in_threads(grad, weight, bits, out, size, threads)
