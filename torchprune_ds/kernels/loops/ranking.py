"""Numba loops for exact top-k selection on float32 scores. The result is one bit an entry.

A selection brackets the threshold, then makes one pass that counts and flags everything outside
the bracket and collects the few scores inside it. The threshold is found exactly among those.
The counts prove that the bracket held, so a wrong guess costs another pass and nothing else.
"""

import numpy as np
from numba import carray

from . import Array, entry, inner
from .masking import Source, keep_bits
from .scanning import (
    BITS,
    FEW,
    KEPT,
    MAX_SPAN,
    OFFSET,
    OPEN,
    SCORES,
    SIGNS,
    SIZE,
    START,
    keep_first_open,
    keep_listed,
    key_at,
    open_keys,
    scan_all,
    spans_of,
)
from .simd import (
    INFINITY,
    MAGNITUDE,
    pointer,
)


@inner
def _first_above(ascending: Array, bound: int) -> int:
    start, stop = 0, ascending.size
    while start < stop:
        middle = (start + stop) >> 1
        start, stop = (start, middle) if ascending[middle] > bound else (middle + 1, stop)
    return start


@inner
def _count_above(keys: Array, ascending: Array, bound: int) -> int:
    narrow, count = np.int32(bound), 0
    for i in range(keys.size):
        count += keys[i] > narrow
    return count + ascending.size - _first_above(ascending, bound)


@inner
def _kth_largest(keys: Array, ascending: Array, k: int, low: int, high: int) -> int:
    """Bisect on the value: vectorised counting beats quickselect and is indifferent to ties."""
    while low < high:
        middle = (low + high) >> 1
        if _count_above(keys, ascending, middle) >= k:
            low = middle + 1
        else:
            high = middle
    return low


@inner
def _sampled_bracket(tensors: Array, total: int, keep: int, signed: bool) -> tuple[int, int]:
    """Bounds at least four standard deviations either side of a sample's threshold."""
    size = int(total ** (2 / 3))
    stride = total // size
    sample = np.empty(size, np.int32)
    row = start = 0
    for i in range(size):
        # Scatter within the stride, or a matrix could be sampled in a single column.
        position = i * total // size + (i * 2654435761 >> 7) % stride
        while position >= start + tensors[row, SIZE]:
            start += tensors[row, SIZE]
            row += 1
        sample[i] = key_at(tensors[row, SCORES], position - start, signed)
    rank, margin, bound = int(keep / total * size), int(2 * size**0.5), np.int64(MAGNITUDE)
    return (
        _kth_largest(sample, sample[:0], rank + margin, -bound, bound),
        _kth_largest(sample, sample[:0], rank - margin, -bound, bound),
    )


@inner
def _rank_ties_in_flat_order(
    spans: Array, found: Array, keys: Array, threshold: int, channels: int, pixels: int
) -> None:
    """Replace `keys` by ones without ties among `spans`, which lie with their channels last."""
    for i in range(keys.size):
        keys[i] = MAGNITUDE if keys[i] > threshold else 0 if keys[i] == threshold else -1
    seen = 0
    for span in spans:
        for i in range(span[OPEN]):
            if keys[seen + i] == 0:
                position = span[START] + (found[span[OFFSET] + i] >> 32)
                within = position % (channels * pixels)
                flat = position - within + within % channels * pixels + within // channels
                keys[seen + i] = MAGNITUDE - 1 - flat
        seen += span[OPEN]


@entry
def select(
    tensors: Array,
    keep: int,
    signed: bool,
    last_ascends: bool,
    layout: tuple[int, int],
    hint: Array,
    threads: int,
) -> bool:
    """Keep the `keep` largest scores of `tensors`, or return False if one is not finite.

    Earlier entries win ties. If `last_ascends`, the last tensor is known to be sorted, finite and
    not negative, and is searched rather than read. `layout` is the first one's numbers of
    channels and pixels if its channels lie last, and otherwise (1, 1). `hint` holds the last
    threshold and how far it may have moved since, or a negative distance if unknown, and is brought
    up to date.
    """
    channels, pixels = layout
    total = largest = 0
    for tensor in tensors:
        total, largest = total + tensor[SIZE], max(largest, tensor[SIZE])
    parts = threads * (1 + largest // (threads * MAX_SPAN))
    spans = spans_of(tensors[: len(tensors) - last_ascends], parts)
    ascending = carray(pointer(tensors[-1, SCORES]), tensors[-1, SIZE] * last_ascends, np.int32)

    last, reach = hint[0], hint[1]
    for attempt in range(1 if reach < 0 else 0, 3):
        if attempt == 0:
            low, high = max(last - reach, -MAGNITUDE), min(last + reach, MAGNITUDE)
        elif attempt == 1 and total > FEW:
            low, high = _sampled_bracket(tensors, total, keep, signed)
        else:
            low, high = -MAGNITUDE, MAGNITUDE
        listing = low < high or pixels > 1
        found, fitted = scan_all(spans, low, high, signed, listing, threads)
        start, stop = _first_above(ascending, low - 1), _first_above(ascending, high)
        wanted, open_ = keep - (ascending.size - stop), 0
        for span in spans:
            if span[KEPT] < 0:
                return False
            wanted, open_ = wanted - span[KEPT], open_ + span[OPEN]
        # If the scores have crowded together, a sample gives a tighter bracket.
        if 0 <= wanted <= open_ + stop - start and (fitted or attempt > 0 or reach == 0):
            break
    if not fitted:
        found, _ = scan_all(spans, low, high, signed, listing, threads)

    threshold, tied, rivals = low, open_, ascending[start:stop]
    if listing:
        keys = open_keys(spans, found, open_)
        cut = threshold = _kth_largest(keys, rivals, wanted, low, high)
        above = _count_above(keys, rivals[:0], threshold)
        tied = _count_above(keys, rivals[:0], threshold - 1) - above
        ties = wanted - _count_above(keys, rivals, threshold)
        if pixels > 1 and 0 < ties < tied:
            _rank_ties_in_flat_order(spans[:parts], found, keys, threshold, channels, pixels)
            cut = _kth_largest(keys, rivals[:0], above + ties, np.int64(0), np.int64(MAGNITUDE))
        keep_listed(spans, found, keys, cut, ties)
    else:
        keep_first_open(spans, found, wanted)
    for row in range(len(spans)):
        tensors[row // parts, KEPT] += spans[row, KEPT]

    # Widen at once and narrow slowly, but never go wider than a sample would.
    wanted_reach = max(reach - (reach + 31) // 32, 2 * abs(threshold - last))
    if open_ > total // 32 + FEW or reach < 0:
        wanted_reach = 0 if 2 * tied > open_ else min(wanted_reach, (high - low) // 8)
    hint[0], hint[1] = threshold, min(wanted_reach, (high - low) // 2) if attempt else wanted_reach
    return True


@entry
def keep_top_k(
    values: Source,
    addresses: tuple[int, int, int],
    bits: Array,
    size: int,
    keep: int,
    signed: bool,
    ascending: bool,
    layout: tuple[int, int],
    hint: Array,
    threads: int,
) -> bool:
    """:func:`select` and ``keep_bits`` for one tensor, in one call from Python.

    `bits` gets a row for the kept entries and one for those whose gradient changes sign.
    """
    scores, competitors, out = addresses
    tensors = np.zeros((2 if competitors else 1, KEPT + 1), np.int64)
    tensors[-1, SCORES], tensors[-1, SIZE] = competitors, size
    tensors[0, SCORES], tensors[0, SIZE] = scores, size
    tensors[0, BITS], tensors[0, SIGNS] = bits[0].ctypes.data, bits[1].ctypes.data
    if not select(tensors, keep, signed, ascending, layout, hint, threads):
        return False
    keep_bits(values, bits[0], out, size, threads)
    return True


@entry
def ascends(scores: int, size: int) -> bool:
    """Whether the scores are as ``select`` needs them to be for `last_ascends`."""
    keys = carray(pointer(scores), size, np.int32)
    for start in range(0, size, FEW):
        block, descents = keys[start : start + FEW + 1], 0
        for i in range(block.size - 1):
            descents += block[i] > block[i + 1]
        if descents:
            return False
    return keys[0] >= 0 and keys[-1] < INFINITY
