"""The kernel contract in Triton, for float32 scores.

Radix selection a byte at a time. Each launch rereads the earlier histograms to learn the bytes
found so far, so the host never looks at a result and a step can be captured in a CUDA graph.
A selection takes six launches of these kernels. Applying it takes one, and so does its gradient.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._compat import assert_on_device
from . import portable
from .bits import (
    SAME_SIZE_INTEGER,
    in_bit_order,
    in_layout_of,
    pack_selection,
    row_bytes,
    unpack_bits,
)
from .contract import NOT_FINITE, Count

BLOCK = 4096
DIGITS = 4

select_in_groups = portable.select_in_groups
update_scores = portable.update_scores


@triton.jit
def _block(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < size


@triton.jit
def _load_keys(
    scores: tl.tensor, offsets: tl.tensor, valid: tl.tensor, SIGNED: tl.constexpr
) -> tl.tensor:
    """Integers that sort as the scores do, or as their magnitudes. Both zeros map to 0."""
    bits = tl.load(scores + offsets, mask=valid, other=0.0).to(tl.int32, bitcast=True)
    keys = bits & 0x7FFFFFFF
    if SIGNED:
        keys = tl.where(bits < 0, -keys, keys)
    return keys


@triton.jit
def _narrow(histograms: tl.tensor, keep: tl.tensor, DIGITS: tl.constexpr) -> tl.tuple:
    """The threshold's first `DIGITS` bytes, and how many scores that start so are kept."""
    wanted = tl.load(keep)
    prefix = tl.zeros((), tl.int32)
    for digit in tl.static_range(DIGITS):
        descending = tl.load(histograms + 256 * digit + 255 - tl.arange(0, 256))
        passed = tl.cumsum(descending, 0) < wanted
        wanted -= tl.sum(tl.where(passed, descending, 0))
        # The leading byte carries the sign, so its bins start at -128.
        top = 127 if digit == 0 else 255
        prefix = prefix * 256 + top - tl.sum(passed.to(tl.int32))
    return prefix, wanted


@triton.jit
def count_digit(
    scores: tl.tensor,
    competitors: tl.tensor,
    size: tl.tensor,
    keep: tl.tensor,
    histograms: tl.tensor,
    DIGIT: tl.constexpr,
    SIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add a block's counts to one byte's histogram. The grid's second axis picks the tensor."""
    offsets, valid = _block(size, BLOCK)
    source = scores
    if tl.program_id(1) == 1:
        source = competitors
    keys = _load_keys(source, offsets, valid, SIGNED)
    if DIGIT == 0:
        digits = (keys >> 24) + 128
        not_finite = tl.sum((tl.abs(keys) >= 0x7F800000).to(tl.int64))
        tl.atomic_add(histograms + 1024, not_finite, mask=not_finite > 0, sem="relaxed")
    else:
        prefix, _ = _narrow(histograms, keep, DIGIT)
        digits = (keys >> (24 - 8 * DIGIT)) & 255
        valid = valid & ((keys >> (32 - 8 * DIGIT)) == prefix)
    counts = tl.histogram(digits, 256, mask=valid).to(tl.int64)
    bins = histograms + 256 * DIGIT + tl.arange(0, 256)
    tl.atomic_add(bins, counts, mask=counts > 0, sem="relaxed")


@triton.jit
def count_blocks(
    scores: tl.tensor,
    size: tl.tensor,
    keep: tl.tensor,
    histograms: tl.tensor,
    above: tl.tensor,
    tied: tl.tensor,
    SIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Count each block's scores above the threshold and equal to it."""
    offsets, valid = _block(size, BLOCK)
    keys = _load_keys(scores, offsets, valid, SIGNED)
    threshold, _ = _narrow(histograms, keep, 4)
    tl.store(above + tl.program_id(0), tl.sum((valid & (keys > threshold)).to(tl.int32)))
    tl.store(tied + tl.program_id(0), tl.sum((valid & (keys == threshold)).to(tl.int32)))


@triton.jit
def _store_bits(row: tl.tensor, length: tl.tensor, flags: tl.tensor, BLOCK: tl.constexpr) -> None:
    places = tl.reshape(flags.to(tl.int32), (BLOCK // 8, 8)) << tl.arange(0, 8)[None, :]
    offsets, valid = _block(length, BLOCK // 8)
    tl.store(row + offsets, tl.sum(places, 1).to(tl.uint8), mask=valid)


@triton.jit
def _load_bits(row: tl.tensor, offsets: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return ((tl.load(row + (offsets >> 3), mask=valid).to(tl.int64) >> (offsets & 7)) & 1) != 0


@triton.jit
def select_blocks(
    selection: tl.tensor,
    length: tl.tensor,
    scores: tl.tensor,
    size: tl.tensor,
    keep: tl.tensor,
    histograms: tl.tensor,
    tied_so_far: tl.tensor,
    SIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets, valid = _block(size, BLOCK)
    keys = _load_keys(scores, offsets, valid, SIGNED)
    threshold, ties = _narrow(histograms, keep, 4)
    block = tl.program_id(0)
    ties -= tl.load(tied_so_far + block - 1, mask=block > 0, other=0)
    tied = keys == threshold
    kept = (keys > threshold) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
    negative = _load_keys(scores, offsets, valid, not SIGNED) < 0
    _store_bits(selection, length, kept & valid, BLOCK)
    _store_bits(selection + length, length, negative, BLOCK)


@triton.jit
def mask_blocks(
    values: tl.tensor, bits: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets, valid = _block(size, BLOCK)
    source, kept = tl.load(values + offsets, mask=valid), _load_bits(bits, offsets, valid)
    tl.store(out + offsets, tl.where(kept, source, tl.zeros_like(source)), mask=valid)


@triton.jit
def gradient_blocks(
    grad: tl.tensor,
    weight: tl.tensor,
    signs: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offsets, valid = _block(size, BLOCK)
    product = tl.load(grad + offsets, mask=valid).to(tl.float32)
    product *= tl.load(weight + offsets, mask=valid).to(tl.float32)
    negative = _load_bits(signs, offsets, valid)
    tl.store(out + offsets, product * tl.where(negative, -1.0, 1.0), mask=valid)


def _blocks(tensor: Tensor) -> int:
    return triton.cdiv(tensor.numel(), BLOCK)


def _histograms(groups: Sequence[Sequence[Tensor]], keep: Tensor, signed: bool) -> Tensor:
    """Four histograms and a count of non-finite scores. A group is S alone, or S and T."""
    histograms = torch.zeros(256 * DIGITS + 1, dtype=torch.int64, device=keep.device)
    for digit in range(DIGITS):
        for group in groups:
            count_digit[_blocks(group[0]), len(group)](
                group[0], group[-1], group[0].numel(), keep, histograms, digit, signed, BLOCK
            )
    assert_on_device(histograms[-1] == 0, NOT_FINITE)
    return histograms


def _block_counts(scores: Tensor, keep: Tensor, histograms: Tensor, signed: bool) -> Tensor:
    counts = torch.empty(2, _blocks(scores), dtype=torch.int32, device=scores.device)
    count_blocks[(_blocks(scores),)](
        scores, scores.numel(), keep, histograms, counts[0], counts[1], signed, BLOCK
    )
    return counts


def _on_device(keep: Count, scores: Tensor) -> Tensor:
    if isinstance(keep, Tensor):
        return keep.to(scores.device)
    return scores.new_full((), keep, dtype=torch.int64)


def select(
    scores: Tensor, competitors: Tensor | None, keep: Count, signed: bool, channels_last: bool
) -> Tensor:
    if scores.dtype is not torch.float32:
        return portable.select(scores, competitors, keep, signed, channels_last)
    group = [t.float().contiguous() for t in (scores, competitors) if t is not None]
    keep, size, length = _on_device(keep, scores), scores.numel(), row_bytes(scores.numel())
    selection = scores.new_empty(2 * length, dtype=torch.uint8)
    with torch.cuda.device_of(scores):
        histograms = _histograms([group], keep, signed)
        tied_so_far = _block_counts(group[0], keep, histograms, signed)[1].cumsum(0)
        select_blocks[(_blocks(scores),)](
            selection, length, group[0], size, keep, histograms, tied_so_far, signed, BLOCK
        )
    if channels_last:
        kept, negative = (unpack_bits(row, scores.shape) for row in selection.view(2, length))
        return pack_selection(kept, negative, channels_last)
    return selection


def split(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    if scores[0].dtype is not torch.float32:
        return portable.split(scores, keep, signed)
    flats, wanted = [tensor.contiguous() for tensor in scores], _on_device(keep, scores[0])
    with torch.cuda.device_of(wanted):
        histograms = _histograms([[flat] for flat in flats], wanted, signed)
        counts = [_block_counts(flat, wanted, histograms, signed).sum(1) for flat in flats]
    above, tied = torch.stack(counts).unbind(1)
    return portable.with_ties(above, tied, keep - above.sum())


def apply(values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
    # Masking only moves bits, so one kernel for each width serves every dtype.
    source = in_bit_order(values.detach(), channels_last).view(
        SAME_SIZE_INTEGER[values.element_size()]
    )
    out = torch.empty_like(source)
    with torch.cuda.device_of(values):
        mask_blocks[(_blocks(out),)](source, bits, out, out.numel(), BLOCK)
    return in_layout_of(values, out.view(values.dtype))


def score_gradient(grad: Tensor, weight: Tensor, selection: Tensor, channels_last: bool) -> Tensor:
    grad, weight = in_bit_order(grad, channels_last), in_bit_order(weight, channels_last)
    out, signs = torch.empty_like(grad, dtype=torch.float32), selection[len(selection) // 2 :]
    with torch.cuda.device_of(grad):
        gradient_blocks[(_blocks(out),)](grad, weight, signs, out, out.numel(), BLOCK)
    return out
