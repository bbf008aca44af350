"""The kernel contract in plain torch, for any device and dtype.

Radix selection: count the scores by their leading 16 bits, see which bin holds the threshold, and
repeat within it. It joins no tensors, sorts only small groups and never waits for the device.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._compat import assert_on_device
from .bits import in_bit_order, masked_by, pack_selection, unpack_bits, with_signs
from .contract import NOT_FINITE, VARIANCE_FLOOR, Count, Damping, ScoreStep

DIGIT_BITS = 16
BINS = 1 << DIGIT_BITS

# Adds up a tensor of counts over the processes that hold the other shards of the scores.
Total = Callable[[Tensor], Tensor]


def _unsharded(counts: Tensor) -> Tensor:
    return counts


def _keys(scores: Tensor, signed: bool) -> Tensor:
    """Flat integers that sort as the scores do, or as their magnitudes. Both zeros map to 0."""
    flat = scores.detach().reshape(-1)
    magnitude = flat.abs().view(torch.int64 if flat.element_size() == 8 else torch.int32)
    return torch.where(flat < 0, -magnitude, magnitude) if signed else magnitude


def _threshold(
    tensors: Sequence[Tensor], keep: Count, signed: bool, total: Total = _unsharded
) -> tuple[Tensor, Count]:
    """The key of the `keep`-th largest score, and how many scores equal to it are kept."""
    device, width = tensors[0].device, 8 * tensors[0].element_size()
    for scores in tensors:
        assert_on_device(scores.isfinite().all().to(device), NOT_FINITE)
    prefix = torch.zeros((), dtype=torch.int64, device=device)
    for shift in range(width - DIGIT_BITS, -1, -DIGIT_BITS):
        leading = shift == width - DIGIT_BITS
        # The leading digit carries the sign, so its bins start below zero.
        first = prefix * BINS - (BINS // 2 if leading else 0)
        histogram = torch.zeros(BINS, dtype=torch.int64, device=device)
        for scores in tensors:
            digits = (_keys(scores, signed) >> shift) - first.to(scores.device)
            matches = ((digits >> DIGIT_BITS) == 0).long()
            counts = matches.new_zeros(BINS).index_add_(0, digits & (BINS - 1), matches)
            histogram += counts.to(device)
        descending = total(histogram).flip(0)
        passed = descending.cumsum(0) < keep
        keep = keep - (descending * passed).sum()
        prefix = first + (BINS - 1) - passed.sum()
    return prefix, keep


def select(
    scores: Tensor, competitors: Tensor | None, keep: Count, signed: bool, channels_last: bool
) -> Tensor:
    tensors = [scores] if competitors is None else [scores, competitors]
    threshold, ties = _threshold(tensors, keep, signed)
    keys = _keys(scores, signed)
    tied = keys == threshold
    kept = ((keys > threshold) | (tied & (tied.cumsum(0) <= ties))).view(scores.shape)
    return pack_selection(kept, (scores < 0) & (not signed), channels_last)


def select_in_groups(
    scores: Tensor, keep: int, size: int, axis: int, channels_last: bool
) -> Tensor:
    assert_on_device(scores.isfinite().all(), NOT_FINITE)
    keys = _keys(scores, signed=False).view(scores.shape).unflatten(axis, (-1, size))
    largest = keys.argsort(dim=axis + 1, descending=True, stable=True).narrow(axis + 1, 0, keep)
    kept = torch.zeros_like(keys, dtype=torch.bool).scatter_(axis + 1, largest, True)
    return pack_selection(kept.flatten(axis, axis + 1), scores < 0, channels_last)


def split(scores: Sequence[Tensor], keep: int, signed: bool, total: Total = _unsharded) -> Tensor:
    threshold, ties = _threshold(scores, keep, signed, total)
    tallies = []
    for tensor in scores:
        keys, bound = _keys(tensor, signed), threshold.to(tensor.device)
        tallies.append(torch.stack([(keys > bound).sum(), (keys == bound).sum()]).to(threshold))
    above, tied = total(torch.stack(tallies)).unbind(1)
    return with_ties(above, tied, ties)


def with_ties(above: Tensor, tied: Tensor, ties: Count) -> Tensor:
    """Add to each count in `above` its share of `ties`, first come, first served."""
    return above + torch.minimum(tied, (ties - (tied.cumsum(0) - tied)).clamp(min=0))


def apply(values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
    return masked_by(values.detach(), unpack_bits(bits, values.shape, channels_last))


def score_gradient(grad: Tensor, weight: Tensor, selection: Tensor, channels_last: bool) -> Tensor:
    product = grad.detach().float() * weight.detach().float()
    return in_bit_order(with_signs(product, selection, channels_last), channels_last)


def damped(scores: Tensor, grad: Tensor, damping: Damping) -> Tensor:
    weight = torch.where(scores < 0, -damping.weight, damping.weight).float()
    rows = (grad * weight / weight.square().clamp_(min=damping.floor)).reshape(
        -1, damping.basis.shape[1]
    )
    along = rows @ damping.basis.T
    if damping.products is not None:
        damping.products.addmm_(along.T, rows)
    removed = (along * damping.shrink) @ damping.basis
    return grad.addcmul(weight, removed.view(grad.shape), value=-1)


def update_scores(
    scores: Tensor,
    grad: Tensor,
    average: Tensor | None,
    variance: Tensor,
    step: ScoreStep,
    damping: Damping | None,
) -> None:
    grad = grad if damping is None else damped(scores, grad, damping)
    slope = torch.where(scores < 0, -grad, grad)
    squares = slope.square()
    if variance.shape != scores.shape:
        squares = squares.reshape(*variance.shape, -1).mean(-1)
    variance.lerp_(squares + VARIANCE_FLOOR, 1 - step.variance_decay)
    average = slope if average is None else average.lerp_(slope, 1 - step.momentum)
    scale = variance.rsqrt().view(variance.shape + (1,) * (scores.dim() - variance.dim()))
    scores.abs_().mul_(1 - step.pull).add_(step.pull * step.centre)
    scores.addcmul_(average, scale, value=-step.rate).clamp_(min=0)
