"""Numba loops for the backward half of a step: the score gradient, and ``fit``'s update."""

import numpy as np
from numba import carray, njit, prange

from .loops import Array, compiled, threaded
from .simd import pointer


@compiled
def _part(address: int, size: int, index: int, parts: int) -> Array:
    """One thread's share of a float32 tensor."""
    start = size * index // parts
    return carray(pointer(address + 4 * start), size * (index + 1) // parts - start, np.float32)


@compiled
def _gradient_part(addresses: tuple[int, ...], size: int, index: int, parts: int) -> None:
    grad, weight = _part(addresses[0], size, index, parts), _part(addresses[1], size, index, parts)
    scores, out = _part(addresses[2], size, index, parts), _part(addresses[3], size, index, parts)
    for i in range(out.size):
        product = grad[i] * weight[i]
        out[i] = -product if scores[i] < 0 else product


@threaded
def score_gradient(grad: int, weight: int, scores: int, out: int, size: int, threads: int) -> None:
    if threads == 1:
        _gradient_part((grad, weight, scores, out), size, 0, 1)
        return
    for thread in prange(threads):
        _gradient_part((grad, weight, scores, out), size, np.int64(thread), threads)


# Reordering a sum lets it vectorise. NaNs still propagate, so that the next selection sees them.
@njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _update_rows(
    addresses: tuple[int, ...],
    rows: int,
    width: int,
    settings: tuple[float, ...],
    index: int,
    parts: int,
) -> None:
    rate, momentum, variance_decay, pull, centre, floor = settings
    stay, shift = np.float32(1 - pull), np.float32(pull * centre)
    fresh, tiny, zero = np.float32(1 - momentum), np.float32(floor), np.float32(0)
    variance, slope = carray(pointer(addresses[4]), rows, np.float32), np.empty(width, np.float32)
    for row in range(rows * index // parts, rows * (index + 1) // parts):
        offset = 4 * width * row
        scores = carray(pointer(addresses[0] + offset), width, np.float32)
        grad = carray(pointer(addresses[1] + offset), width, np.float32)
        if addresses[2]:
            weight = carray(pointer(addresses[2] + offset), width, np.float32)
            for i in range(width):
                slope[i] = grad[i] * weight[i]
        else:
            for i in range(width):
                slope[i] = -grad[i] if scores[i] < 0 else grad[i]
        squares = zero
        for i in range(width):
            squares += slope[i] * slope[i]
        variance[row] += (1 - variance_decay) * (squares / width + floor - variance[row])
        if addresses[3]:
            average = carray(pointer(addresses[3] + offset), width, np.float32)
            for i in range(width):
                mixed = average[i] + fresh * (slope[i] - average[i])
                # A dead unit's average would otherwise decay into the slow denormal range.
                average[i] = slope[i] = zero if abs(mixed) < tiny else mixed
        scale = np.float32(rate / np.sqrt(variance[row]))
        for i in range(width):
            size = abs(scores[i]) * stay + shift - scale * slope[i]
            scores[i] = zero if size < 0 else size


@threaded
def update_scores(
    addresses: tuple[int, ...], rows: int, width: int, settings: tuple[float, ...], threads: int
) -> None:
    """``portable.update_scores`` a row at a time, while the row is in the cache."""
    if threads == 1:
        _update_rows(addresses, rows, width, settings, np.int64(0), np.int64(1))
        return
    for thread in prange(threads):
        _update_rows(addresses, rows, width, settings, np.int64(thread), threads)
