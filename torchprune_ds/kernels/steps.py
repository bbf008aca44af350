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
reordered = njit(cache=True, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
# The addresses that an update is given. Those of WEIGHT, BASIS, SHRINK and IMAGE may be 0.
SCORES, GRAD, WEIGHT, AVERAGE, VARIANCE, BASIS, SHRINK, IMAGE = range(8)


@compiled
def _row(address: int, row: int, width: int) -> Array:
    return carray(pointer(address + 4 * width * row), width, np.float32)


@reordered
def _damp(
    grad: Array, out: Array, addresses: tuple[int, ...], directions: int, image: Array
) -> None:
    """Three directions at a time, so that the row is not loaded again for each."""
    width, shrink = grad.size, _row(addresses[SHRINK], 0, directions)
    for j in range(0, directions, 3):
        u, v = _row(addresses[BASIS], j, width), _row(addresses[BASIS], j + 1, width)
        w = _row(addresses[BASIS], j + 2, width)
        a = b = c = np.float32(0)
        for i in range(width):
            a, b, c = a + grad[i] * u[i], b + grad[i] * v[i], c + grad[i] * w[i]
        if addresses[IMAGE]:
            for k, along in enumerate((a, b, c)):
                target = image[j + k]
                for i in range(width):
                    target[i] += along * grad[i]
        a, b, c = a * shrink[j], b * shrink[j + 1], c * shrink[j + 2]
        for i in range(width):
            out[i] -= a * u[i] + b * v[i] + c * w[i]


@reordered
def _update_rows(
    addresses: tuple[int, ...],
    shape: tuple[int, ...],
    settings: tuple[float, ...],
    images: Array,
    index: int,
) -> None:
    rows, width, directions = shape
    rate, momentum, variance_decay, pull, centre, floor = settings
    stay, shift = np.float32(1 - pull), np.float32(pull * centre)
    fresh, tiny, zero = np.float32(1 - momentum), np.float32(floor), np.float32(0)
    variance, slope = _row(addresses[VARIANCE], 0, rows), np.empty(width, np.float32)
    image = images[index]
    for row in range(rows * index // len(images), rows * (index + 1) // len(images)):
        scores, grad = _row(addresses[SCORES], row, width), _row(addresses[GRAD], row, width)
        weight, average = _row(addresses[WEIGHT], row, width), _row(addresses[AVERAGE], row, width)
        for i in range(width):
            slope[i] = grad[i]
        if directions:
            _damp(grad, slope, addresses, directions, image)
        if addresses[WEIGHT]:
            for i in range(width):
                slope[i] *= weight[i]
        else:
            for i in range(width):
                slope[i] = -slope[i] if scores[i] < 0 else slope[i]
        squares = zero
        for i in range(width):
            squares += slope[i] * slope[i]
        variance[row] += (1 - variance_decay) * (squares / width + floor - variance[row])
        scale = np.float32(rate / np.sqrt(variance[row]))
        for i in range(width):
            mixed = average[i] + fresh * (slope[i] - average[i])
            # A dead unit's average would otherwise decay into the slow denormal range.
            average[i] = zero if abs(mixed) < tiny else mixed
            size = abs(scores[i]) * stay + shift - scale * mixed
            scores[i] = zero if size < 0 else size


@threaded
def _update_in_threads(
    addresses: tuple[int, ...], shape: tuple[int, ...], settings: tuple[float, ...], images: Array
) -> None:
    for thread in prange(len(images)):
        _update_rows(addresses, shape, settings, images, np.int64(thread))


@compiled
def update_scores(
    addresses: tuple[int, ...], shape: tuple[int, ...], settings: tuple[float, ...], threads: int
) -> None:
    """``portable.update_scores`` a row at a time, while the row is in the cache.

    `shape` holds the number of rows, their width and the number of damped directions.
    """
    _, width, directions = shape
    images = np.zeros((threads, directions if addresses[IMAGE] else 0, width), np.float32)
    if threads == 1:
        _update_rows(addresses, shape, settings, images, np.int64(0))
    else:
        _update_in_threads(addresses, shape, settings, images)
    for image in images:
        for j in range(len(image)):
            total = _row(addresses[IMAGE], j, width)
            for i in range(width):
                total[i] += image[j, i]
