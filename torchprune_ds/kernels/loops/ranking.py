"""Numba loops for exact top-k selection on float32 scores. The result is one bit an entry.

A selection brackets the threshold, then makes one pass that counts and flags everything outside
the bracket and collects the few scores inside it. The threshold is found exactly among those.
The counts prove that the bracket held, so a wrong guess costs another pass and nothing else.
"""

import numpy as np

from . import Array, entry, inner, scanning
from .scanning import BITS, FEW, KEPT, MAX_SPAN, OFFSET, OPEN, SCORES, SIGNS, SIZE, START
from .simd import MAGNITUDE, WORD


@inner
def _count_above(keys: Array, bound: int) -> int:
    narrow, count = np.int32(bound), 0
    for i in range(keys.size):
        count += keys[i] > narrow
    return count


@inner
def _kth_largest(keys: Array, k: int, low: int, high: int) -> int:
    """Bisect on the value: vectorised counting beats quickselect and is indifferent to ties."""
    while low < high:
        middle = (low + high) >> 1
        if _count_above(keys, middle) >= k:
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
        sample[i] = scanning.key_at(tensors[row, SCORES], position - start, signed)
    rank, margin, bound = int(keep / total * size), int(2 * size**0.5), np.int64(MAGNITUDE)
    return (
        _kth_largest(sample, rank + margin, -bound, bound),
        _kth_largest(sample, rank - margin, -bound, bound),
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
    tensors: Array, keep: int, signed: bool, channels: int, pixels: int, hint: Array, threads: int
) -> bool:
    """Keep the `keep` largest scores of `tensors`, or return False if one is not finite.

    Earlier entries win ties. `channels` and `pixels` are the first tensor's if its channels lie
    last, and otherwise 1. `hint` holds the last threshold and how far it may have moved since, or a
    negative distance if unknown, and is brought up to date.
    """
    total = largest = 0
    for tensor in tensors:
        total, largest = total + tensor[SIZE], max(largest, tensor[SIZE])
    parts = threads * (1 + largest // (threads * MAX_SPAN))
    spans = scanning.spans_of(tensors, parts)

    last, drift = hint[0], hint[1]
    for attempt in range(1 if drift < 0 else 0, 3):
        if attempt == 0:
            low, high = max(last - drift, -MAGNITUDE), min(last + drift, MAGNITUDE)
        elif attempt == 1 and total > FEW:
            low, high = _sampled_bracket(tensors, total, keep, signed)
        else:
            low, high = -MAGNITUDE, MAGNITUDE
        listing = low < high or pixels > 1
        found, fitted = scanning.scan_all(spans, low, high, signed, listing, threads)
        wanted, open_ = keep, 0
        for span in spans:
            if span[KEPT] < 0:
                return False
            wanted, open_ = wanted - span[KEPT], open_ + span[OPEN]
        # If the scores have crowded together, a sample gives a tighter bracket.
        if 0 <= wanted <= open_ and (fitted or attempt > 0 or drift == 0):
            break
    if not fitted:
        found, _ = scanning.scan_all(spans, low, high, signed, listing, threads)

    threshold, tied = low, open_
    if listing:
        keys = scanning.open_keys(spans, found, open_)
        cut = threshold = _kth_largest(keys, wanted, low, high)
        above = _count_above(keys, threshold)
        tied = _count_above(keys, threshold - 1) - above
        ties = wanted - above
        if pixels > 1 and 0 < ties < tied:
            _rank_ties_in_flat_order(spans[:parts], found, keys, threshold, channels, pixels)
            cut = _kth_largest(keys, above + ties, np.int64(0), np.int64(MAGNITUDE))
        scanning.keep_listed(spans, found, keys, cut, ties)
    else:
        scanning.keep_first_open(spans, found, wanted)
    for row in range(len(spans)):
        tensors[row // parts, KEPT] += spans[row, KEPT]

    # Widen at once and narrow slowly, but never go wider than a sample would.
    wanted_drift = max(drift - (drift + 31) // 32, 2 * abs(threshold - last))
    if open_ > total // 32 + FEW or drift < 0:
        wanted_drift = 0 if 2 * tied > open_ else min(wanted_drift, (high - low) // 8)
    hint[0], hint[1] = threshold, min(wanted_drift, (high - low) // 2) if attempt else wanted_drift
    return True


@entry
def select_one(
    scores: int,
    competitors: int,
    selection: int,
    size: int,
    keep: int,
    signed: bool,
    channels: int,
    pixels: int,
    hint: Array,
    threads: int,
) -> bool:
    """:func:`select` for scores and any competitors, which also writes the bits of a selection."""
    tensors = np.zeros((2 if competitors else 1, KEPT + 1), np.int64)
    tensors[-1, SCORES], tensors[-1, SIZE] = competitors, size
    tensors[0, SCORES], tensors[0, SIZE] = scores, size
    tensors[0, BITS], tensors[0, SIGNS] = selection, selection + (size + WORD - 1) // WORD * 8
    return select(tensors, keep, signed, channels, pixels, hint, threads)
