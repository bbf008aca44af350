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
def _visit_columns(adam: Adam, inputs: int, table: Array, stepping: bool, team: Team) -> None:
    """Add each output's squares to the thread's layer of `table`, or step at the rates in it."""
    _, matrices, outputs = table.shape
    first, stop = share_of(matrices * inputs, 1, team)
    for line in range(first, stop):
        cells = np.int64(table[0 if stepping else team[0], line // inputs].ctypes.data)
        for i in range(0, outputs, LANES):
            left, position = outputs - i, line * outputs + i
            slope, cell = _slope(adam, position, left), load(cells + 4 * i, left)
            if stepping:
                _step(adam, slope, cell, position, left)
            else:
                store(cells + 4 * i, left, cell + slope * slope)


@entry
def update_columns(adam: Adam, shape: tuple[int, int, int], threads: int) -> None:
    """For (matrices, inputs, outputs), as in a transposed weight or a bias. Nothing is damped."""
    inputs, count = shape[1], shape[0] * shape[2]
    table = np.zeros((threads, shape[0], shape[2]), np.float32)
    _visit_columns((adam, inputs, table, np.bool_(False)), threads)
    for i in range(0, count, LANES):
        cells, squares = np.int64(table.ctypes.data) + 4 * i, repeat(0.0)
        for thread in range(threads):
            squares = squares + load(cells + 4 * thread * count, count - i)
        store(cells, count - i, _scale(adam, squares / repeat(np.float32(inputs)), i, count - i))
    _visit_columns((adam, inputs, table, np.bool_(True)), threads)


@threaded
def _update_rows(
    adam: Adam, damping: Damping, shape: tuple[int, int], stacks: Array, buffers: Array, team: Team
) -> None:
    """Each row is projected, then damped, then stepped. Each stage needs the last one's sums."""
    (rows, width), (weight, floor, damped, shrink, observed) = shape, damping
    first, stop = share_of(rows, 1, team)
    slopes, recovered = _aligned(buffers[team[0], 0]), _aligned(buffers[team[0], 1])
    basis, products = _aligned(stacks[0]), _aligned(stacks[1 + team[0]]) if observed else 0
    zero, least = repeat(0.0), repeat(floor)
    for row in range(first, stop):
        start, squares, sums = row * width, zero, stack_of(zero)
        for i in range(0, width, LANES):
            slope = _slope(adam, start + i, width - i)
            store(slopes + 4 * i, LANES, slope)
            if damped:
                w = read(weight, start + i, width - i)
                grad = slope * w / where_less(w * w, least, least, w * w)
                store(recovered + 4 * i, LANES, grad)
                sums = add_products(sums, load_stack(basis + 4 * STACK * i), grad)
        along, removed = totals(sums, shrink) if damped else (sums, sums)
        for i in range(0, width if products else 0, LANES):
            target, grad = products + 4 * STACK * i, load(recovered + 4 * i, LANES)
            store_stack(target, add_products(load_stack(target), along, grad))
        for i in range(0, width, LANES):
            slope = load(slopes + 4 * i, LANES)
            if damped:
                part = inner_product(removed, load_stack(basis + 4 * STACK * i))
                slope = slope - read(weight, start + i, width - i) * part
                store(slopes + 4 * i, LANES, slope)
            squares = squares + slope * slope
        scale = first_repeated(_scale(adam, repeat(total(squares) / width), row, 1))
        for i in range(0, width, LANES):
            _step(adam, load(slopes + 4 * i, LANES), scale, start + i, width - i)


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
