"""The Numba loops for ``portable.update_scores``. All the tensors are float32."""

import numpy as np
from numba import carray

from . import Array, entry, inner, vectorised
from .parallel import Team, share_of, threaded
from .simd import pointer

# The addresses of SCORES, GRAD, AVERAGE and VARIANCE; then a ScoreStep and the variance's floor.
# AVERAGE is 0 where there is no momentum.
Adam = tuple[tuple[int, ...], tuple[float, ...]]
SCORES, GRAD, AVERAGE, VARIANCE = range(4)
CHUNK = 2048
# The addresses of a Damping's weight, basis and shrink; the number of directions; and its floor.
Damping = tuple[int, int, int, int, float]


@inner
def _row(address: int, index: int, width: int) -> Array:
    return carray(pointer(address + 4 * index * width), width, np.float32)


@vectorised
def _dot(x: Array, y: Array) -> float:
    total = np.float32(0)
    for i in range(x.size):
        total += x[i] * y[i]
    return total  # type: ignore[return-value]


@vectorised
def _add(target: Array, factor: float, x: Array) -> None:
    for i in range(x.size):
        target[i] += np.float32(factor) * x[i]


@vectorised
def _read_slopes(adam: Adam, row: int, slopes: Array) -> None:
    """The gradient of ``|S|``."""
    scores, grad = _row(adam[0][SCORES], row, slopes.size), _row(adam[0][GRAD], row, slopes.size)
    for i in range(slopes.size):
        slopes[i] = -grad[i] if scores[i] < 0 else grad[i]


@vectorised
def _damp(damping: Damping, row: int, slopes: Array, scratch: int, products: int) -> None:
    (_, basis, shrink, directions, floor), width = damping, slopes.size
    weight, grad, removed = (
        _row(damping[0], row, width),
        _row(scratch, 1, width),
        _row(scratch, 2, width),
    )
    for i in range(width):
        grad[i] = slopes[i] * weight[i] / max(weight[i] * weight[i], np.float32(floor))
        removed[i] = 0
    for j in range(directions):
        along = _dot(grad, _row(basis, j, width))
        _add(removed, along * _row(shrink, j, 1)[0], _row(basis, j, width))
        if products:
            _add(_row(products, j, width), along, grad)
    for i in range(width):
        slopes[i] -= weight[i] * removed[i]


@vectorised
def _to_rates(adam: Adam, row: int, squares: Array) -> None:
    """Bring a row of variances up to date, and replace the mean `squares` by the scores' rates."""
    (rate, _, decay, _, _, floor), variance = adam[1], _row(adam[0][VARIANCE], row, squares.size)
    for i in range(squares.size):
        variance[i] += np.float32(1 - decay) * (squares[i] + np.float32(floor) - variance[i])
        squares[i] = np.float32(rate) / np.sqrt(variance[i])


@vectorised
def _step(adam: Adam, row: int, slopes: Array, rates: Array) -> None:
    _, momentum, _, pull, centre, floor = adam[1]
    scores = _row(adam[0][SCORES], row, rates.size)
    zero, kept, pulled = np.float32(0), np.float32(1 - pull), np.float32(pull * centre)
    if adam[0][AVERAGE]:
        average = _row(adam[0][AVERAGE], row, rates.size)
        for i in range(rates.size):
            slopes[i] = average[i] + np.float32(1 - momentum) * (slopes[i] - average[i])
            # A dead unit's average would otherwise decay into the slow denormal range.
            average[i] = zero if abs(slopes[i]) < np.float32(floor) else slopes[i]
    for i in range(rates.size):
        size = abs(scores[i]) * kept + pulled - rates[i] * slopes[i]
        scores[i] = zero if size < 0 else size


@threaded
def _update_rows(
    adam: Adam, damping: Damping, rows: int, buffers: Array, observing: bool, team: Team
) -> None:
    scratch, width = np.int64(buffers[team[0]].ctypes.data), buffers.shape[2]
    slopes, rates = _row(scratch, 0, width), _row(scratch, 1, width)
    first, stop = share_of(rows, 1, team)
    for row in range(first, stop):
        _read_slopes(adam, row, slopes)
        if damping[3]:
            _damp(damping, row, slopes, scratch, observing * (scratch + 3 * 4 * width))
        rates[0] = _dot(slopes, slopes) / width
        _to_rates(adam, row, rates[:1])
        rates[:] = rates[0]
        _step(adam, row, slopes, rates)


@entry
def update_rows(
    adam: Adam, damping: Damping, products: int, shape: tuple[int, int], threads: int
) -> None:
    """For (outputs, inputs). `products` is 0 if they are not wanted."""
    # For each thread: three rows to work in, and then its products.
    buffers = np.zeros((threads, 3 + damping[3], shape[1]), np.float32)
    _update_rows((adam, damping, shape[0], buffers, products != 0), threads)
    for thread in range(threads if products else 0):
        for j in range(damping[3]):
            _add(_row(products, j, shape[1]), 1.0, buffers[thread, 3 + j])


@threaded
def _update_entries(adam: Adam, size: int, buffers: Array, team: Team) -> None:
    (first, stop), (s, g, a, v) = share_of(size, CHUNK, team), adam[0]
    for i in range(first, stop, CHUNK):
        chunk = (s + 4 * i, g + 4 * i, a + 4 * i if a else a, v + 4 * i), adam[1]
        slopes, rates = buffers[team[0], 0, : stop - i], buffers[team[0], 1, : stop - i]
        _read_slopes(chunk, 0, slopes)
        np.square(slopes, rates)
        _to_rates(chunk, 0, rates)
        _step(chunk, 0, slopes, rates)


@entry
def update_entries(adam: Adam, size: int, threads: int) -> None:
    """For rows of one entry, as in a bias, and for a variance of each entry."""
    _update_entries((adam, size, np.empty((threads, 2, CHUNK), np.float32)), threads)


@threaded
def _visit_columns(adam: Adam, inputs: int, table: Array, stepping: bool, team: Team) -> None:
    """Add each output's squares to the thread's layer of `table`, or step at the rates in it."""
    slopes = table[team[0], -1]
    first, stop = share_of((table.shape[1] - 1) * inputs, 1, team)
    for line in range(first, stop):
        _read_slopes(adam, line, slopes)
        if stepping:
            _step(adam, line, slopes, table[0, line // inputs])
        else:
            sums = table[team[0], line // inputs]
            for i in range(sums.size):
                sums[i] += slopes[i] * slopes[i]


@entry
def update_columns(adam: Adam, shape: tuple[int, int, int], threads: int) -> None:
    """For (matrices, inputs, outputs) as in a transposed weight. Nothing is damped."""
    matrices, inputs, outputs = shape
    # Each thread has a row for each matrix, and one more to work in.
    table = np.zeros((threads, matrices + 1, outputs), np.float32)
    _visit_columns((adam, inputs, table, np.bool_(False)), threads)
    for matrix in range(matrices):
        for i in range(outputs):
            table[0, matrix, i] = table[:, matrix, i].sum() / inputs
        _to_rates(adam, matrix, table[0, matrix])
    _visit_columns((adam, inputs, table, np.bool_(True)), threads)
