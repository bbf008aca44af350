"""The Numba loop for ``fit``'s update of the scores."""

import numpy as np
from numba import prange

from . import Array, entry, inlined, inner, threaded
from .masking import Source, read
from .simd import (
    LANES,
    STACK,
    Floats,
    add_products,
    first_repeated,
    inner_product,
    inverse_root,
    load,
    load_stack,
    negate_flagged,
    prefetch,
    repeat,
    stack_of,
    store,
    store_stack,
    total,
    totals,
    where,
)

# The addresses that an update is given. Those of BASIS, SHRINK and IMAGE may be 0.
SCORES, AVERAGE, VARIANCE, BASIS, SHRINK, IMAGE = range(6)


@inner
def _aligned(memory: Array) -> int:
    return (int(np.int64(memory.ctypes.data)) + 63) & -64


@inlined
def _slope(grad: Floats, weight: Source, scores: int, position: int, left: int) -> Floats:
    """The gradient of ``|S|``, from that of W ⊙ H if there is a weight, or else from that of S."""
    if weight[0]:
        return grad * read(weight, position, left)
    return negate_flagged(load(scores + 4 * position, left) < repeat(0.0), grad)


@inlined
def _step(
    slope: Floats,
    scale: Floats,
    addresses: tuple[int, ...],
    settings: tuple[float, ...],
    position: int,
    left: int,
) -> None:
    _, momentum, _, pull, centre, floor = settings
    scores, average = addresses[SCORES] + 4 * position, addresses[AVERAGE] + 4 * position
    prefetch(scores)
    prefetch(average)
    mixed, zero = load(average, left), repeat(0.0)
    mixed = mixed + repeat(1 - momentum) * (slope - mixed)
    # A dead unit's average would otherwise decay into the slow denormal range.
    store(average, left, where(abs(mixed) < repeat(floor), zero, mixed))
    size = abs(load(scores, left)) * repeat(1 - pull) + repeat(pull * centre) - scale * mixed
    store(scores, left, where(size < zero, zero, size))


@inlined
def _scale(squares: Floats, variance: int, count: int, settings: tuple[float, ...]) -> Floats:
    """Bring `count` variances up to date, and return the rate for each."""
    rate, _, decay, _, _, floor = settings
    mixed = load(variance, count)
    mixed = mixed + repeat(1 - decay) * (squares + repeat(floor) - mixed)
    store(variance, count, mixed)
    return repeat(rate) * inverse_root(mixed)


@inner
def _update_column(
    grad: Source,
    weight: Source,
    addresses: tuple[int, ...],
    settings: tuple[float, ...],
    first: int,
    stop: int,
) -> None:
    """Rows of one entry, as in a bias, are taken a vector at a time."""
    for row in range(first, stop, LANES):
        slope = _slope(read(grad, row, stop - row), weight, addresses[SCORES], row, stop - row)
        scale = _scale(slope * slope, addresses[VARIANCE] + 4 * row, stop - row, settings)
        _step(slope, scale, addresses, settings, row, stop - row)


@inner
def _update_rows(
    grad: Source,
    weight: Source,
    addresses: tuple[int, ...],
    shape: tuple[int, int],
    settings: tuple[float, ...],
    stacks: Array,
    buffers: Array,
    thread: int,
) -> None:
    """Each row is projected, then damped, then stepped, and each stage needs the last one's sum.

    One loop serves three rows, each at its own stage, so that memory is never left idle.
    """
    rows, width = shape
    first, stop = rows * thread // len(buffers), rows * (thread + 1) // len(buffers)
    if width == 1:
        _update_column(grad, weight, addresses, settings, first, stop)
        return
    zero = repeat(0.0)
    slopes, basis = _aligned(buffers[thread]), _aligned(stacks[0])
    image = _aligned(stacks[1 + thread]) if addresses[IMAGE] else 0
    along, removed, scale = stack_of(zero), stack_of(zero), zero
    for row in range(first - (addresses[BASIS] != 0), stop + 1):
        stepping, damping, projecting = row > first, first <= row < stop, row + 1 < stop
        squares, ahead = zero, stack_of(zero)
        for i in range(0, width, LANES):
            left, position = width - i, row * width + i
            if stepping:
                waiting = load(slopes + 4 * i, LANES)
                _step(waiting, scale, addresses, settings, position - width, left)
            slope = read(grad, position, left) if damping else zero
            if image:
                target = image + 4 * STACK * i
                store_stack(target, add_products(load_stack(target), along, slope))
            if addresses[BASIS]:
                directions = load_stack(basis + 4 * STACK * i)
                slope = slope - inner_product(removed, directions)
                if projecting:
                    ahead = add_products(ahead, directions, read(grad, position + width, left))
            if damping:
                slope = _slope(slope, weight, addresses[SCORES], position, left)
                store(slopes + 4 * i, LANES, slope)
                squares = squares + slope * slope
        if damping:
            mean, variance = repeat(total(squares) / width), addresses[VARIANCE] + 4 * row
            scale = first_repeated(_scale(mean, variance, 1, settings))
        if addresses[BASIS]:
            along, removed = totals(ahead, addresses[SHRINK])


@threaded
def _update_in_threads(
    grad: Source,
    weight: Source,
    addresses: tuple[int, ...],
    shape: tuple[int, int],
    settings: tuple[float, ...],
    stacks: Array,
    buffers: Array,
) -> None:
    for thread in prange(len(buffers)):
        _update_rows(grad, weight, addresses, shape, settings, stacks, buffers, np.int64(thread))


@entry
def update_scores(
    grad: Source,
    weight: Source,
    addresses: tuple[int, ...],
    shape: tuple[int, int],
    settings: tuple[float, ...],
    threads: int,
) -> None:
    """``portable.update_scores`` for a matrix of this `shape`, with STACK directions or none."""
    width, images = shape[1], threads if addresses[IMAGE] else 0
    directions, padded = STACK if addresses[BASIS] else 0, width + 2 * LANES
    # The directions, and then each thread's image of them, interleaved a vector at a time.
    stacks = np.zeros((1 + images, directions * padded), np.float32)
    buffers = np.empty((threads, padded), np.float32)
    for j in range(directions):
        for i in range(0, width, LANES):
            direction = load(addresses[BASIS] + 4 * (j * width + i), width - i)
            store(_aligned(stacks[0]) + 4 * (STACK * i + LANES * j), LANES, direction)
    if threads == 1:
        _update_rows(grad, weight, addresses, shape, settings, stacks, buffers, np.int64(0))
    else:
        _update_in_threads(grad, weight, addresses, shape, settings, stacks, buffers)
    for thread in range(images):
        for j in range(directions):
            for i in range(0, width, LANES):
                part = load(_aligned(stacks[1 + thread]) + 4 * (STACK * i + LANES * j), LANES)
                target = addresses[IMAGE] + 4 * (j * width + i)
                store(target, width - i, load(target, width - i) + part)
