"""The Numba loops for ``portable.update_scores``."""

import numpy as np

from . import Array, entry, inlined, inner
from .masking import Source, read
from .parallel import Team, share_of, threaded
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
    prefetch,
    repeat,
    stack_of,
    store,
    store_stack,
    total,
    totals,
    where_less,
)

# The addresses of SCORES, GRAD, AVERAGE and VARIANCE; then a ScoreStep and the variance's floor.
Adam = tuple[tuple[int, ...], tuple[float, ...]]
SCORES, GRAD, AVERAGE, VARIANCE = range(4)
# A Damping with addresses for its tensors. They are 0 where there is none.
Damping = tuple[Source, float, int, int, int]


@inner
def _aligned(memory: Array) -> int:
    return (int(np.int64(memory.ctypes.data)) + 63) & -64


@inlined
def _slope(adam: Adam, position: int, left: int) -> Floats:
    """The gradient of ``|S|``."""
    grad, zero = read((adam[0][GRAD], 4), position, left), repeat(0.0)
    return where_less(read((adam[0][SCORES], 4), position, left), zero, zero - grad, grad)


@inlined
def _step(adam: Adam, slope: Floats, scale: Floats, position: int, left: int) -> None:
    _, momentum, _, pull, centre, floor = adam[1]
    scores, average = adam[0][SCORES] + 4 * position, adam[0][AVERAGE] + 4 * position
    prefetch(average)
    mixed, zero = load(average, left), repeat(0.0)
    mixed = mixed + repeat(1 - momentum) * (slope - mixed)
    # A dead unit's average would otherwise decay into the slow denormal range.
    store(average, left, where_less(abs(mixed), repeat(floor), zero, mixed))
    size = abs(load(scores, left)) * repeat(1 - pull) + repeat(pull * centre) - scale * mixed
    store(scores, left, where_less(size, zero, zero, size))


@inlined
def _scale(adam: Adam, squares: Floats, row: int, count: int) -> Floats:
    """Bring `count` variances up to date, and return the rate for each."""
    rate, _, decay, _, _, floor = adam[1]
    mixed = load(adam[0][VARIANCE] + 4 * row, count)
    mixed = mixed + repeat(1 - decay) * (squares + repeat(floor) - mixed)
    store(adam[0][VARIANCE] + 4 * row, count, mixed)
    return repeat(rate) * inverse_root(mixed)


@threaded
def _update_columns(adam: Adam, shape: tuple[int, int, int], sums: Array, team: Team) -> None:
    matrices, inputs, outputs = shape
    first, stop = share_of(outputs, LANES, team)
    for matrix in range(matrices):
        start, end = matrix * inputs * outputs, (matrix + 1) * inputs * outputs
        scales = np.int64(sums[matrix].ctypes.data)
        for line in range(start, end, outputs):
            for i in range(first, stop, LANES):
                slope = _slope(adam, line + i, stop - i)
                store(scales + 4 * i, stop - i, load(scales + 4 * i, stop - i) + slope * slope)
        for i in range(first, stop, LANES):
            mean = load(scales + 4 * i, stop - i) / repeat(np.float32(inputs))
            store(scales + 4 * i, stop - i, _scale(adam, mean, matrix * outputs + i, stop - i))
        for line in range(start, end, outputs):
            for i in range(first, stop, LANES):
                slope, scale = _slope(adam, line + i, stop - i), load(scales + 4 * i, stop - i)
                _step(adam, slope, scale, line + i, stop - i)


@entry
def update_columns(adam: Adam, shape: tuple[int, int, int], threads: int) -> None:
    """For (matrices, inputs, outputs), as in a transposed weight or a bias. Nothing is damped."""
    _update_columns((adam, shape, np.zeros((shape[0], shape[2]), np.float32)), threads)


@threaded
def _update_rows(
    adam: Adam, damping: Damping, shape: tuple[int, int], stacks: Array, buffers: Array, team: Team
) -> None:
    """Each row is projected, then damped, then stepped, and each stage needs the last one's sum.

    One loop serves three rows, each at its own stage, so that memory is never left idle.
    """
    (rows, width), (weight, floor, damped, shrink, observed) = shape, damping
    first, stop = share_of(rows, 1, team)
    slopes, recovered = _aligned(buffers[team[0], 0]), _aligned(buffers[team[0], 1])
    basis, products = _aligned(stacks[0]), _aligned(stacks[1 + team[0]]) if observed else 0
    zero, least = repeat(0.0), repeat(floor)
    along, removed, scale = stack_of(zero), stack_of(zero), zero
    for row in range(first - (damped != 0), stop + 1):
        stepping, current, projecting = row > first, first <= row < stop, row + 1 < stop
        squares, ahead = zero, stack_of(zero)
        for i in range(0, width, LANES):
            left, position = width - i, row * width + i
            if stepping:
                _step(adam, load(slopes + 4 * i, LANES), scale, position - width, left)
            slope = _slope(adam, position, left) if current else zero
            if products and current:
                target, grad = products + 4 * STACK * i, load(recovered + 4 * i, LANES)
                store_stack(target, add_products(load_stack(target), along, grad))
            if damped:
                directions = load_stack(basis + 4 * STACK * i)
                if current:
                    part = inner_product(removed, directions)
                    slope = slope - read(weight, position, left) * part
                if projecting:
                    w = read(weight, position + width, left)
                    inverse = w / where_less(w * w, least, least, w * w)
                    grad = _slope(adam, position + width, left) * inverse
                    store(recovered + 4 * i, LANES, grad)
                    ahead = add_products(ahead, directions, grad)
            store(slopes + 4 * i, LANES, slope)
            squares = squares + slope * slope
        if current:
            scale = first_repeated(_scale(adam, repeat(total(squares) / width), row, 1))
        if damped:
            along, removed = totals(ahead, shrink)


@entry
def update_rows(adam: Adam, damping: Damping, shape: tuple[int, int], threads: int) -> None:
    """For (outputs, inputs), with STACK directions or none."""
    width, basis, products = shape[1], damping[2], damping[4]
    directions, observers = STACK if basis else 0, threads if products else 0
    # The directions, and then each thread's products, interleaved a vector at a time.
    stacks = np.zeros((1 + observers, directions * (width + 2 * LANES)), np.float32)
    buffers = np.empty((threads, 2, width + 2 * LANES), np.float32)
    for j in range(directions):
        for i in range(0, width, LANES):
            direction = load(basis + 4 * (j * width + i), width - i)
            store(_aligned(stacks[0]) + 4 * (STACK * i + LANES * j), LANES, direction)
    _update_rows((adam, damping, shape, stacks, buffers), threads)
    for thread in range(observers):
        for j in range(directions):
            for i in range(0, width, LANES):
                part = load(_aligned(stacks[1 + thread]) + 4 * (STACK * i + LANES * j), LANES)
                target = products + 4 * (j * width + i)
                store(target, width - i, load(target, width - i) + part)
