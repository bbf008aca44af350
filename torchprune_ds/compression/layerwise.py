"""The start: the mask that best preserves one layer's outputs, found by ADMM on its Gram matrix.

ADMM alternates between the dense matrix nearest in output to W, and the pruned matrix nearest in
value to that. So an entry is judged by what the others in its row can or cannot make up for.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..patterns.selection import top_k_mask
from .layer import Layer

ITERATIONS = 20
# Added to the inputs' correlations, against fitting the sample's accidents.
FROZEN_DAMPING = 0.1
REFIT_DAMPING = 0.02
# How strongly the two matrices are drawn together. Weights that may move need a gentle beginning.
FROZEN_PENALTY = 0.8
REFIT_PENALTIES = 0.05, 0.15, 0.5, 1.5
# A frozen mask begins soft and hardens to this. A hard one would flip to and fro.
FINAL_SOFTNESS = 1e-4
# The least lead, which keeps a mask exact where rounding would tie two scores.
MARGIN = 1e-3
TINY = 1e-30


class Solution(NamedTuple):
    """In the weight's own shape."""

    # About the logarithm of an entry's worth over the threshold's. Those above zero are kept.
    leads: Tensor
    # After a refit: the survivors' new values, and those that the others would come back with.
    weight: Tensor | None


def cubic_ramp(progress: float) -> float:
    """The share of the pruning that is done (Zhu and Gupta, 2017)."""
    return 1 - (1 - min(progress, 1)) ** 3


@torch.no_grad()
def solve(layer: Layer, keep: int, refit: bool) -> Solution:
    """Keep so many of the layer's units."""
    weight = layer.importance()
    # The scale is of no account, and this one keeps the squares within range.
    scale = weight.abs().mean().clamp(min=TINY)
    squares = layer.pattern.reduce(weight.div_(scale).square())
    amount, gains, refitted = 1 - keep / squares.numel(), squares, None
    if layer.is_correlated and 0 < amount < 1 and refit:
        latent = _refit(layer, weight, amount)
        gains = layer.pattern.reduce(latent.square())
        refitted = layer.as_stored(layer.matrices(latent) * (scale / layer.input_norms()))
    elif layer.is_correlated and 0 < amount < 1:
        gains = _frozen_gains(layer, weight, squares, amount)
    leads = _leads(layer, gains, squares, amount, keep)
    return Solution(layer.as_stored(layer.pattern.expand(leads, weight.shape)), refitted)


@torch.no_grad()
def refit_to_inputs(layer: Layer, kept: Tensor) -> Tensor:
    """The weight whose `kept` inputs best make up for the others, which keep their values."""
    weight = layer.importance()
    if layer.is_correlated:
        flags = kept.to(weight.device).repeat_interleave(weight.shape[2:].numel())
        rows, system = layer.matrices(weight)[0], layer.correlations(REFIT_DAMPING)[0]
        shares = torch.linalg.solve(system[flags][:, flags], system[flags][:, ~flags])
        rows[:, flags] += rows[:, ~flags] @ shares.T.to(rows.device)
    return layer.as_stored(layer.matrices(weight) / layer.input_norms())


def _frozen_gains(layer: Layer, weight: Tensor, squares: Tensor, amount: float) -> Tensor:
    """How much each unit lowers the error by staying, when no value may change."""
    pull, sizes = (
        _pull(layer, FROZEN_DAMPING, FROZEN_PENALTY),
        layer.contests(squares.clamp(min=TINY)),
    )
    pruned, dual = weight, torch.zeros_like(weight)
    for iteration in range(ITERATIONS):
        latent = _dense_step(layer, weight, pruned, dual, pull)
        gains = layer.pattern.reduce((2 * latent).sub_(weight).mul_(weight))
        contests = layer.contests(gains)
        softness = FINAL_SOFTNESS ** (iteration / (ITERATIONS - 1))
        margins = (contests - _threshold(contests, amount)).div_(sizes)
        mask = margins.div_(2 * softness).add_(0.5).clamp_(0, 1).view_as(gains)
        pruned = weight * layer.pattern.expand(mask, weight.shape)
        dual = latent.sub_(pruned)
    return gains


def _refit(layer: Layer, weight: Tensor, amount: float) -> Tensor:
    """A dense matrix whose largest units are the least-squares fit under their own mask."""
    pruned, dual, each = weight, torch.zeros_like(weight), ITERATIONS // len(REFIT_PENALTIES)
    for stage, penalty in enumerate(REFIT_PENALTIES):
        pull = _pull(layer, REFIT_DAMPING, penalty)
        dual *= REFIT_PENALTIES[max(stage - 1, 0)] / penalty
        for done in range(stage * each + 1, (stage + 1) * each + 1):
            latent = _dense_step(layer, weight, pruned, dual, pull)
            gains = layer.pattern.reduce(latent.square())
            contests = layer.contests(gains)
            mask = contests >= _threshold(contests, amount)
            if (ramp := cubic_ramp(2 * done / ITERATIONS)) < 1:
                # The losers leave by degrees, the least of each output first.
                losers = gains.masked_fill(mask.view_as(gains), torch.inf)
                losers = losers.view(len(contests), 1, -1, 1)
                mask = losers >= _threshold(losers, amount * ramp).nan_to_num_()
            pruned = latent * layer.pattern.expand(mask.view_as(gains), weight.shape)
            dual = latent - pruned
    return latent


def _pull(layer: Layer, damping: float, penalty: float) -> Tensor:
    """The part of a change to a row that the penalty wins against the row's error."""
    return layer.inverse_correlations(damping + penalty).mul_(penalty)


def _dense_step(layer: Layer, weight: Tensor, pruned: Tensor, dual: Tensor, pull: Tensor) -> Tensor:
    origin = weight + dual
    return layer.matrices(origin).baddbmm_(layer.matrices(pruned - origin), pull).view_as(weight)


def _threshold(contests: Tensor, amount: float) -> Tensor:
    """Midway between the best unit that each contest drops and the worst that it keeps."""
    dropped = round(amount * contests.shape[2])
    lower = contests.kthvalue(max(dropped, 1), dim=2, keepdim=True).values
    if not dropped:
        return lower
    upper = torch.where(contests > lower, contests, torch.inf).amin(2, keepdim=True)
    return torch.where(upper.isinf(), lower + lower.abs() * MARGIN, (lower + upper) / 2)


def _leads(layer: Layer, gains: Tensor, squares: Tensor, amount: float, keep: int) -> Tensor:
    contests = layer.contests(gains)
    usual = _threshold(squares.view(len(contests), 1, -1, 1), max(amount, 0.5))
    usual.clamp_(min=MARGIN**2)

    def level(values: Tensor) -> Tensor:
        # A logarithm of the magnitude, which passes smoothly through the gains below zero.
        return (values / usual).abs_().sqrt_().asinh_().copysign_(values)

    leads = (level(contests) - level(_threshold(contests, amount))).view_as(gains)
    if layer.pattern.fixed_count(layer.weight.shape) is not None:
        return leads
    # Each contest has rounded its own count.
    kept = top_k_mask(leads, keep)
    leads -= leads.max() if not keep else leads[kept].min()
    return torch.where(kept, leads + MARGIN, leads - MARGIN)
