"""One pass over scores that settles those outside a bracket, and then the rest from its lists."""

import numpy as np
from numba import carray

from . import Array, inner
from .parallel import Team, threaded
from .simd import MAGNITUDE, WORD, classify, count_bits, pointer

# Columns of a tensor: its scores, their number, where to flag the kept ones and the negative ones
# (0 for nowhere), and how many are kept. A span, one thread's share of a tensor, also has its
# first position, how many entries the bracket leaves open, and the place and room to list them.
SCORES, SIZE, BITS, SIGNS, KEPT, START, OPEN, OFFSET, ROOM = range(9)
# Up to this many scores, looking at all of them is quicker than sampling a bracket.
FEW = 1024
LOW_HALF = 0xFFFFFFFF
# A position within a span has to fit in half a word.
MAX_SPAN = 1 << 30


@inner
def key_at(scores: int, position: int, signed: bool) -> int:
    """The scalar twin of ``classify``. Both zeros map to 0."""
    bits = carray(pointer(scores + 4 * position), 1, np.int32)[0]
    return -(bits & MAGNITUDE) if signed and bits < 0 else bits & MAGNITUDE


@inner
def spans_of(tensors: Array, parts: int) -> Array:
    spans = np.empty((len(tensors) * parts, ROOM + 1), np.int64)
    for row in range(len(spans)):
        tensor, span, share = tensors[row // parts], spans[row], row % parts
        words = (tensor[SIZE] + WORD - 1) // WORD
        first, stop = words * share // parts, words * (share + 1) // parts
        span[START], span[SCORES] = WORD * first, tensor[SCORES] + 4 * WORD * first
        span[SIZE] = max(min(WORD * stop, tensor[SIZE]) - span[START], 0)
        for column in (BITS, SIGNS):
            span[column] = tensor[column] and tensor[column] + 8 * first
        span[ROOM] = min(span[SIZE] + 1, span[SIZE] // 8 + FEW)
    return spans


@inner
def _words(address: int, span: Array) -> Array:
    return carray(pointer(address), (span[SIZE] + WORD - 1) // WORD, np.int64)


@inner
def _scan(span: Array, found: Array, low: int, high: int, signed: bool, listing: bool) -> None:
    """Keep the scores above the bracket, and list open ones' positions and keys while they fit.

    Without `listing`, the open ones are only flagged. KEPT is -1 if a score is not finite.
    """
    scores, size, entries, last = span[SCORES], span[SIZE], found[span[OFFSET] :], span[ROOM] - 1
    kept_words, sign_words = _words(span[BITS], span), _words(span[SIGNS], span)
    flagging = span[BITS] != 0
    kept = count = broken = 0
    for word in range(kept_words.size):
        start = WORD * word
        above, open_, negative, bad = classify(scores + 4 * start, size - start, signed, low, high)
        kept, broken = kept + count_bits(above), broken | bad
        if flagging:
            kept_words[word], sign_words[word] = above, 0 if signed else negative
        if listing:
            while open_:
                position = start + count_bits(~open_ & (open_ - 1))
                key = key_at(scores, position, signed)
                entries[min(count, last)] = position << 32 | key & LOW_HALF
                count += 1
                open_ &= open_ - 1
        else:
            count += count_bits(open_)
            if flagging:
                entries[word] = open_
    span[KEPT], span[OPEN] = -1 if broken else kept, count


@threaded
def _scan_spans(
    spans: Array, found: Array, low: int, high: int, signed: bool, listing: bool, team: Team
) -> None:
    for row in range(team[0], len(spans), team[1]):
        _scan(spans[row], found, low, high, signed, listing)


@inner
def scan_all(
    spans: Array, low: int, high: int, signed: bool, listing: bool, threads: int
) -> tuple[Array, bool]:
    """The lists of open entries, and whether they all fitted. If not, the next call has room."""
    room = 0
    for span in spans:
        span[OFFSET] = room
        room += span[ROOM] if listing else span[SIZE] // WORD + 1
    found = np.empty(room, np.int64)
    _scan_spans((spans, found, low, high, signed, listing), threads)
    fitted = True
    for span in spans:
        if listing and span[OPEN] > span[ROOM]:
            fitted, span[ROOM] = False, span[OPEN]
    return found, fitted


@inner
def open_keys(spans: Array, found: Array, size: int) -> Array:
    keys, count = np.empty(size, np.int32), 0
    for span in spans:
        entries = found[span[OFFSET] :]
        for i in range(min(span[OPEN], size)):
            keys[count + i] = entries[i]
        count += span[OPEN]
    return keys


@inner
def keep_first_open(spans: Array, found: Array, ties: int) -> None:
    """Settle a bracket of a single value, in which every open entry is tied."""
    for span in spans:
        share = min(ties, span[OPEN])
        ties, span[KEPT] = ties - share, span[KEPT] + share
        kept_words = _words(span[BITS], span)
        for word in range(kept_words.size if span[BITS] and share else 0):
            open_ = found[span[OFFSET] + word]
            if count_bits(open_) > share:
                beyond = open_
                for _ in range(share):
                    beyond &= beyond - 1
                kept_words[word] |= open_ ^ beyond
                break
            kept_words[word] |= open_
            share -= count_bits(open_)


@inner
def keep_listed(spans: Array, found: Array, keys: Array, threshold: int, ties: int) -> None:
    seen = 0
    for span in spans:
        kept_words, entries, count = _words(span[BITS], span), found[span[OFFSET] :], 0
        for i in range(span[OPEN]):
            tied = keys[seen + i] == threshold
            kept = (keys[seen + i] > threshold) | (tied & (ties > 0))
            ties, count, position = ties - tied, count + kept, entries[i] >> 32
            if span[BITS]:
                kept_words[position // WORD] |= kept << position % WORD
        seen, span[KEPT] = seen + span[OPEN], span[KEPT] + count
