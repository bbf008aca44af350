"""Numba loops that apply the bits of a selection, to the weights and to their gradient."""

import numpy as np
from numba import carray, prange

from . import Array, entry, inlined, inner, threaded
from .simd import (
    LANES,
    MAGNITUDE,
    PREFETCH_BYTES,
    Floats,
    copy_flagged,
    first_lanes,
    keys_above,
    load,
    load_bfloat16,
    negate_flagged,
    pointer,
    prefetch,
    repeat,
    store,
    where,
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
    prefetch(address + PREFETCH_BYTES)
    return load(address, left) if itemsize == 4 else load_bfloat16(address, left)


@entry
def pack_signs(values: int, size: int, words: Array) -> float:
    """The one magnitude that float32 `values` have, or 0. `words` get their signs."""
    key = carray(pointer(values), 1, np.int32)[0] & MAGNITUDE
    for start in range(0, size, LANES):
        vector = load(values + 4 * start, size - start)
        equal = keys_above(vector, False, key - 1) & ~keys_above(vector, False, key)
        if equal != first_lanes(size - start):
            return 0.0
        words[start // LANES] = ~keys_above(vector, True, 0)
    return abs(carray(pointer(values), 1, np.float32)[0])


@inner
def _share(size: int, index: int, parts: int) -> tuple[int, int]:
    words = (size + LANES - 1) // LANES
    return words * index // parts, words * (index + 1) // parts


@inner
def _keep_part(values: Source, bits: Array, out: int, size: int, index: int, parts: int) -> None:
    address, itemsize, _ = values
    first, stop = _share(size, index, parts)
    for word in range(first, stop):
        start, byte = LANES * word, np.uint64(2 * word)
        left, offset = size - start, start * (itemsize or 4)
        flags = np.int64(bits[byte]) | np.int64(bits[byte + np.uint64(left > 8)]) << 8
        prefetch(out + offset + PREFETCH_BYTES)
        if itemsize:
            prefetch(address + offset + PREFETCH_BYTES)
            copy_flagged(address + offset, out + offset, left, flags, itemsize)
        else:
            store(out + offset, left, where(flags, read(values, start, left), repeat(0.0)))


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
    for word in range(first, stop):
        start = LANES * word
        product = read(grad, start, size - start) * read(weight, start, size - start)
        prefetch(out + 4 * start + PREFETCH_BYTES)
        store(out + 4 * start, size - start, negate_flagged(negative[np.uint64(word)], product))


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
