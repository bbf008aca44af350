"""The kernel contract in plain torch, for any device and dtype.

Radix selection: count the scores by their leading 16 bits, see which bin holds the threshold, and
repeat within it. It never sorts, never joins tensors and never waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_internals import assert_async

NOT_FINITE = "scores must be finite, but one is NaN or infinite; check the loss and learning rate"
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
    tensors: Sequence[Tensor], keep: Tensor | int, signed: bool, total: Total = _unsharded
) -> tuple[Tensor, Tensor | int]:
    """The key of the `keep`-th largest score, and how many scores equal to it are kept."""
    device, width = tensors[0].device, 8 * tensors[0].element_size()
    for scores in tensors:
        assert_async(scores.isfinite().all().to(device), NOT_FINITE)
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


def keep_top_k(
    values: Tensor,
    scores: Tensor,
    competitors: Tensor | None,
    keep: Tensor | int,
    signed: bool,
) -> Tensor:
    tensors = [scores] if competitors is None else [scores, competitors]
    threshold, ties = _threshold(tensors, keep, signed)
    keys = _keys(scores, signed)
    tied = keys == threshold
    mask = (keys > threshold) | (tied & (tied.cumsum(0) <= ties))
    return masked_by(values.detach(), mask.view(values.shape))


def masked_by(values: Tensor, mask: Tensor) -> Tensor:
    """The result has the layout of `values`, and +0 for a dropped entry."""
    return values.clone().masked_fill_(~mask, 0)


def _place_values(device: torch.device) -> Tensor:
    return (1 << torch.arange(8, device=device)).to(torch.uint8)


def pack_bits(mask: Tensor) -> Tensor:
    """Eight entries a byte in flat order, the first in the lowest bit."""
    padded = torch.nn.functional.pad(mask.reshape(-1), (0, -mask.numel() % 8))
    return (padded.view(-1, 8) * _place_values(mask.device)).sum(1, dtype=torch.uint8)


def unpack_bits(bits: Tensor, shape: torch.Size) -> Tensor:
    return (bits[:, None] & _place_values(bits.device)).bool().view(-1)[: shape.numel()].view(shape)


def split_top_k(
    scores: Sequence[Tensor], keep: int, signed: bool, total: Total = _unsharded
) -> Tensor:
    threshold, ties = _threshold(scores, keep, signed, total)
    tallies = []
    for tensor in scores:
        keys, bound = _keys(tensor, signed), threshold.to(tensor.device)
        tallies.append(torch.stack([(keys > bound).sum(), (keys == bound).sum()]).to(threshold))
    above, tied = total(torch.stack(tallies)).unbind(1)
    return with_ties(above, tied, ties)


def with_ties(above: Tensor, tied: Tensor, ties: Tensor | int) -> Tensor:
    """Add to each count in `above` its share of `ties`, first come, first served."""
    return above + torch.minimum(tied, (ties - (tied.cumsum(0) - tied)).clamp(min=0))


def in_layout_of(values: Tensor, result: Tensor) -> Tensor:
    """A contiguous `result` in the memory format of `values`, which convolutions follow."""
    return result if values.is_contiguous() else torch.empty_like(values).copy_(result)


def score_gradient(grad: Tensor, weight: Tensor, scores: Tensor) -> Tensor:
    product = grad.to(scores.dtype) * weight.to(scores.dtype)
    return torch.where(scores < 0, -product, product)


class ScoreStep(NamedTuple):
    rate: float
    momentum: float
    variance_decay: float
    pull: float
    centre: float


class Damping(NamedTuple):
    """Each row of a gradient loses the fraction `shrink` of its part along each row of `basis`."""

    basis: Tensor
    shrink: Tensor
    # If given, gains ``basis @ grad.T @ grad``.
    image: Tensor | None


# Added to every variance, so that none decays to zero or into the slow denormal range.
VARIANCE_FLOOR = 1e-30


def update_scores(
    scores: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    average: Tensor,
    variance: Tensor,
    step: ScoreStep,
    damping: Damping | None,
) -> None:
    """One step on ``|S|``. With a `weight`, `grad` is that of W ⊙ H, and otherwise that of S."""
    if damping is not None:
        rows = grad.flatten(1)
        along = rows @ damping.basis.T
        if damping.image is not None:
            damping.image.addmm_(along.T, rows)
        grad = rows.addmm(along * damping.shrink, damping.basis, alpha=-1).view(grad.shape)
    slope = torch.where(scores < 0, -grad, grad) if weight is None else grad * weight
    squares = slope.square().reshape(len(variance), -1).mean(1)
    variance.lerp_(squares + VARIANCE_FLOOR, 1 - step.variance_decay)
    average.lerp_(slope, 1 - step.momentum)
    scale = variance.rsqrt().view(scores.shape[:1] + (1,) * (scores.dim() - 1))
    scores.abs_().mul_(1 - step.pull).add_(step.pull * step.centre)
    scores.addcmul_(average, scale, value=-step.rate).clamp_(min=0)
