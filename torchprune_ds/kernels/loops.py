"""Numba loops for exact top-k selection on float32 scores.

A selection brackets the threshold, then makes one pass that counts and masks everything outside
the bracket and collects the few scores inside it. The threshold is found exactly among those.
The counts prove that the bracket held, so a wrong guess costs another pass and nothing else.

Tensors arrive as addresses: ``Tensor.numpy`` is slower and stops FSDP from freeing the storage.
"""

from typing import Any

import numpy as np
from numba import carray, njit, prange

from .simd import INFINITY, LANES, MAGNITUDE, classify, copy_selected, count_bits, pointer

Array = np.ndarray[Any, Any]

# Columns of a span: a run of scores, the values that they mask and the result (0 for none).
SCORES, SIZE, VALUES, OUT = range(4)
# Columns of a span's tally: entries kept and left open, and where to list the open ones.
KEPT, OPEN, OFFSET, ROOM = range(4)
# What a selection reports.
DISTINCT, TIE_SPLIT, NOT_FINITE = range(3)
# Up to this many scores, looking at all of them is quicker than sampling a bracket.
FEW = 1024
LOW_HALF = 0xFFFFFFFF
# A position within a span has to fit in half a word.
MAX_SPAN = 1 << 30

compiled = njit(cache=True, nogil=True, error_model="numpy")
threaded = njit(cache=True, nogil=True, error_model="numpy", parallel=True)


@compiled
def _key(span: Array, position: int, signed: bool) -> int:
    """An integer that sorts as the score does, or as its magnitude. Both zeros map to 0."""
    bits = carray(pointer(span[SCORES] + 4 * position), 1, np.int32)[0]
    return -(bits & MAGNITUDE) if signed and bits < 0 else bits & MAGNITUDE


@compiled
def _count_above(keys: Array, bound: int) -> int:
    narrow = np.int32(bound)
    count = 0
    for i in range(keys.size):
        count += keys[i] > narrow
    return count


@compiled
def _kth_largest(keys: Array, k: int, low: int, high: int) -> int:
    """Bisect on the value: vectorised counting beats quickselect and is indifferent to ties."""
    while low < high:
        middle = (low + high) >> 1
        if _count_above(keys, middle) >= k:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def _sampled_bracket(spans: Array, total: int, keep: int, signed: bool) -> tuple[int, int]:
    """Bounds at least four standard deviations either side of a sample's threshold."""
    size = int(total ** (2 / 3))
    stride = total // size
    sample = np.empty(size, np.int32)
    row = start = 0
    for i in range(size):
        # Scatter within the stride, or a matrix could be sampled in a single column.
        position = i * total // size + (i * 2654435761 >> 7) % stride
        while position >= start + spans[row, SIZE]:
            start += spans[row, SIZE]
            row += 1
        sample[i] = _key(spans[row], position - start, signed)
    rank, margin = int(keep / total * size), int(2 * size**0.5)
    return (
        _kth_largest(sample, rank + margin, -MAGNITUDE, MAGNITUDE),
        _kth_largest(sample, rank - margin, -MAGNITUDE, MAGNITUDE),
    )


@compiled
def _scan(
    span: Array, tally: Array, found: Array, low: int, high: int, signed: bool, itemsize: int
) -> None:
    """Keep the scores above the bracket, and list open ones' positions and keys while they fit."""
    scores, size, values, out = span[SCORES], span[SIZE], span[VALUES], span[OUT]
    entries = found[tally[OFFSET] :]
    whole, last = size - size % LANES, tally[ROOM] - 1
    kept = count = 0
    for start in range(0, whole, LANES):
        above, open_ = classify(scores + 4 * start, low, high, signed)
        kept += count_bits(above)
        if out:
            copy_selected(values + itemsize * start, out + itemsize * start, above, itemsize)
        while open_:
            position = start + count_bits(~open_ & (open_ - 1))
            entries[min(count, last)] = position << 32 | _key(span, position, signed) & LOW_HALF
            count += 1
            open_ &= open_ - 1
    for position in range(whole, size):
        entries[min(count, last)] = position << 32 | _key(span, position, signed) & LOW_HALF
        if out:
            _write(values, out, position, np.int64(0), itemsize)
        count += 1
    tally[KEPT], tally[OPEN] = kept, count


@threaded
def _scan_in_threads(
    spans: Array,
    tally: Array,
    found: Array,
    low: int,
    high: int,
    signed: bool,
    itemsize: int,
    threads: int,
) -> None:
    for thread in prange(threads):
        for row in range(np.int64(thread), len(spans), threads):
            _scan(spans[row], tally[row], found, low, high, signed, itemsize)


@compiled
def _scan_all(
    spans: Array, tally: Array, low: int, high: int, signed: bool, itemsize: int, threads: int
) -> tuple[Array, bool]:
    """The lists of open entries, and whether they all fitted. If not, the next call has room."""
    room = 0
    for row in range(len(spans)):
        tally[row, OFFSET] = room
        room += tally[row, ROOM]
    found = np.empty(room, np.int64)
    if threads > 1:
        _scan_in_threads(spans, tally, found, low, high, signed, itemsize, threads)
    else:
        for row in range(len(spans)):
            _scan(spans[row], tally[row], found, low, high, signed, itemsize)
    fitted = True
    for row in range(len(spans)):
        fitted &= tally[row, OPEN] <= tally[row, ROOM]
        tally[row, ROOM] = max(tally[row, ROOM], tally[row, OPEN])
    return found, fitted


@compiled
def _open_keys(tally: Array, found: Array) -> Array:
    keys = np.empty(tally[:, OPEN].sum(), np.int32)
    count = 0
    for row in range(len(tally)):
        entries = found[tally[row, OFFSET] :]
        for i in range(tally[row, OPEN]):
            keys[count + i] = entries[i]
        count += tally[row, OPEN]
    return keys


@compiled
def _write(values: int, out: int, position: int, kept: int, itemsize: int) -> None:
    source = carray(pointer(values + itemsize * position), itemsize, np.uint8)
    target = carray(pointer(out + itemsize * position), itemsize, np.uint8)
    for byte in range(itemsize):
        target[byte] = source[byte] * kept


@compiled
def select(
    tensors: Array, counts: Array, keep: int, signed: bool, itemsize: int, hint: Array, threads: int
) -> int:
    """Keep the `keep` largest scores of `tensors`, one span a row, earlier entries winning ties.

    `counts` receives the number kept of each. `hint` holds the last threshold and how far it may
    have moved since, or a negative distance if unknown, and is brought up to date.
    """
    parts = threads * (1 + tensors[:, SIZE].max() // (threads * MAX_SPAN))
    spans = np.empty((len(tensors) * parts, 4), np.int64)
    tally = np.empty((len(spans), 4), np.int64)
    total = 0
    for row in range(len(spans)):
        tensor, share = tensors[row // parts], row % parts
        start = tensor[SIZE] * share // parts
        size = tensor[SIZE] * (share + 1) // parts - start
        spans[row, SCORES], spans[row, SIZE] = tensor[SCORES] + 4 * start, size
        spans[row, VALUES] = tensor[VALUES] + itemsize * start
        spans[row, OUT] = tensor[OUT] + itemsize * start if tensor[OUT] else 0
        tally[row, ROOM] = min(size + 1, size // 8 + FEW)
        total += size

    last, reach = hint[0], hint[1]
    for attempt in range(1 if reach < 0 else 0, 3):
        if attempt == 0:
            low, high = max(last - reach, -MAGNITUDE), min(last + reach, MAGNITUDE)
        elif attempt == 1 and total > FEW:
            low, high = _sampled_bracket(spans, total, keep, signed)
        else:
            low, high = -MAGNITUDE, MAGNITUDE
        found, fitted = _scan_all(spans, tally, low, high, signed, itemsize, threads)
        if not fitted and attempt == 0 and reach > 0:
            continue  # The scores have crowded together, and a sample gives a tighter bracket.
        if not fitted:
            found, _ = _scan_all(spans, tally, low, high, signed, itemsize, threads)
        keys = _open_keys(tally, found)
        if _count_above(keys, INFINITY - 1) or _count_above(keys, -INFINITY) < keys.size:
            return NOT_FINITE
        wanted = keep
        for row in range(len(spans)):
            wanted -= tally[row, KEPT]
        if _count_above(keys, high) <= wanted <= _count_above(keys, low - 1):
            break

    threshold = _kth_largest(keys, wanted, low, high)
    ties = wanted - _count_above(keys, threshold)
    seen = 0
    for row in range(len(spans)):
        span, offset, count = spans[row], tally[row, OFFSET], tally[row, KEPT]
        for i in range(tally[row, OPEN]):
            tied = keys[seen + i] == threshold
            kept = (keys[seen + i] > threshold) | (tied & (ties > 0))
            ties -= tied
            count += kept
            if span[OUT] and kept:
                _write(span[VALUES], span[OUT], found[offset + i] >> 32, np.int64(1), itemsize)
        seen += tally[row, OPEN]
        counts[row // parts] += count

    # Widen at once and narrow slowly, but never go wider than a sample would.
    wanted_reach = max(reach - (reach + 31) // 32, 2 * abs(threshold - last))
    if keys.size > total // 32 + FEW or reach < 0:
        wanted_reach = min(wanted_reach, (high - low) // 8)
    hint[0], hint[1] = threshold, min(wanted_reach, (high - low) // 2) if attempt else wanted_reach
    return TIE_SPLIT if ties < 0 else DISTINCT


@compiled
def select_one(
    scores: int,
    size: int,
    values: int,
    out: int,
    competitors: int,
    keep: int,
    signed: bool,
    itemsize: int,
    hint: Array,
    threads: int,
) -> int:
    """:func:`select` for one tensor. Building its table here is quicker than in Python."""
    tensors = np.zeros((2 if competitors else 1, 4), np.int64)
    tensors[-1, SCORES], tensors[-1, SIZE] = competitors, size
    tensors[0, SCORES], tensors[0, SIZE] = scores, size
    tensors[0, VALUES], tensors[0, OUT] = values, out
    return select(tensors, np.zeros(2, np.int64), keep, signed, itemsize, hint, threads)


@compiled
def _keep_words(values: int, bits: int, out: int, itemsize: int, first: int, stop: int) -> None:
    words = carray(pointer(bits), stop, np.int64)
    for word in range(first, stop):
        offset = word * LANES * itemsize
        copy_selected(values + offset, out + offset, words[word], itemsize)


@threaded
def keep_bits(values: int, bits: int, out: int, size: int, itemsize: int, threads: int) -> None:
    words = size // LANES
    if threads == 1:
        _keep_words(values, bits, out, itemsize, 0, words)
    else:
        for thread in prange(threads):
            first, stop = words * np.int64(thread), words * np.int64(thread + 1)
            _keep_words(values, bits, out, itemsize, first // threads, stop // threads)
    packed = carray(pointer(bits), (size + 7) // 8, np.uint8)
    for position in range(words * LANES, size):
        _write(values, out, position, packed[position >> 3] >> (position & 7) & 1, itemsize)
