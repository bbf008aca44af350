"""The optimizer of the scores."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import kernels
from ..kernels.contract import ScoreStep
from ..masking.learned import LearnedMask
from ..model.axes import Axes, axes_of
from ..model.targets import Site, targets_of
from ..patterns.budget import Budget
from ..sharding import gathered, is_sharded, local, part_of, sum_over_shards
from .damping import Damper

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm

# Scores move as a random walk does, so their rate is this over the root of the step count.
BASE_RATE = 0.012
# The same for trained weights without BatchNorm, which would absorb the shift that a flip causes.
LOW_BASE_RATE = 0.002
WEIGHT_LR = 1e-3
MOMENTUM = 0.8
VARIANCE_DECAY = 0.99
# The fraction of its distance by which a score nears the threshold in a step, at the peak rate.
PULL = 1.2e-3
# Under a global amount, a tensor's rate grows as this power of how much smaller it is.
SMALL_TENSOR_BOOST = 0.4


def score_lr(steps: int, low: bool = False) -> float:
    return (LOW_BASE_RATE if low else BASE_RATE) / math.sqrt(steps)


class _Layer(NamedTuple):
    """What the update of one tensor of scores needs to know about its layer."""

    axes: Axes
    # Both, or neither if the gradient is not damped.
    weight: Tensor | None = None
    damper: Damper | None = None


def _layer(mask: LearnedMask, site: Site | None, damped: bool) -> _Layer:
    scores = mask.scores
    if site is None or scores.shape != mask.shape:
        return _Layer(Axes())
    axes = axes_of(site)
    if not damped or site.beneath or scores.dim() <= axes.depth or not scores.numel():
        return _Layer(axes)
    width = axes.by_output(torch.empty(scores.shape, device="meta")).shape[axes.depth :].numel()
    total = functools.partial(sum_over_shards, local(scores) if axes.input == 0 else scores)
    return _Layer(axes, site.weight, Damper(width, _mean_size(site.weight), scores, total))


def _mean_size(tensor: Tensor) -> float:
    total = local(tensor.detach()).abs().sum(dtype=torch.float32)
    return float(sum_over_shards(tensor, total)) / max(tensor.numel(), 1)


class ScoreOptimizer(torch.optim.Optimizer):
    """Adam on ``|S|``, with one second moment an output and a pull toward the threshold.

    Without the pull, a score that was useful early drifts too far away ever to flip again.
    """

    def __init__(
        self, model: nn.Module, masks: list[LearnedMask], lr: float | None, steps: int
    ) -> None:
        warm = any(mask.warm_start for mask in masks)
        # Such a model needs the low rate, and damping harms it.
        fragile = warm and not any(isinstance(module, BatchNorm) for module in model.modules())
        groups = []
        families: dict[Budget | LearnedMask, list[LearnedMask]] = {}
        for mask in masks:
            families.setdefault(mask.budget or mask, []).append(mask)
        for family in families.values():
            largest, rivals = max(mask.scores.numel() for mask in family), family[0].competitors
            # Where the competitors lie. Under an amount any centre will do, if all share it.
            centre = _mean_size(family[0].scores if rivals is None else rivals)
            for mask in family:
                # At one rate, large tensors would starve small ones, the last layer above all.
                boost = max(largest / max(mask.scores.numel(), 1), 1) ** SMALL_TENSOR_BOOST
                rate = (lr or score_lr(steps, low=fragile)) * boost
                # The pull would in time erase a start that is worth keeping.
                pull = {"centre": centre, "pull_per_lr": 0.0 if warm else PULL / rate}
                groups.append({"params": [mask.scores], "lr": rate, **pull})
        super().__init__(groups, {})
        sites = {target.site.masking: target.site for target in targets_of(model)}
        self.layers = {mask.scores: _layer(mask, sites.get(mask), not fragile) for mask in masks}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False):
            for group in self.param_groups:
                (scores,) = group["params"]
                if scores.grad is not None:
                    self._update(scores, scores.grad, group)

    def _update(self, parameter: nn.Parameter, grad: Tensor, group: dict[str, float]) -> None:
        state, layer = self.state[parameter], self.layers[parameter]
        # Where ranks hold different inputs of one output, each updates the whole tensor.
        whole = layer.axes.input == 0 and is_sharded(parameter)
        fetch, by_output = gathered if whole else local, layer.axes.by_output
        stored = fetch(parameter)
        scores = by_output(stored)
        if not state:
            state["step"], state["average"] = 0, torch.zeros_like(scores)
            state["variance"] = scores.new_zeros(scores.shape[: layer.axes.depth])
        count = state["step"] = state["step"] + 1
        damping = None
        if layer.damper is not None and layer.weight is not None:
            damping = layer.damper.at(count, by_output(fetch(layer.weight)))
        rate = group["lr"] * math.sqrt(1 - VARIANCE_DECAY**count) / (1 - MOMENTUM**count)
        pull = group["pull_per_lr"] * group["lr"]
        step = ScoreStep(rate, MOMENTUM, VARIANCE_DECAY, pull, group["centre"])
        if scores.numel():
            kernels.implementation(scores).update_scores(
                scores, by_output(fetch(grad)), state["average"], state["variance"], step, damping
            )
        if whole and is_sharded(parameter):
            local(parameter).copy_(part_of(stored, parameter))


def default_optimizers(
    model: nn.Module, lr: float | None, weight_lr: float | None, steps: int
) -> list[torch.optim.Optimizer]:
    """One optimizer for the scores and one for whatever else is trainable, where there are any."""
    for rate in (lr, weight_lr):
        if rate is not None and not 0 < rate < math.inf:
            raise ValueError(f"a learning rate must be positive and finite, got {rate!r}")
    masks = [m for m in model.modules() if isinstance(m, LearnedMask) and m.scores.requires_grad]
    scores = {id(mask.scores) for mask in masks}
    others = [p for p in model.parameters() if p.requires_grad and id(p) not in scores]
    if not masks and not others:
        raise ValueError("there is nothing to train; call torchprune_ds.double_score(model) first")
    optimizers: list[torch.optim.Optimizer] = []
    if masks:
        optimizers.append(ScoreOptimizer(model, masks, lr, steps))
    if others:
        rate = weight_lr or (None if masks else lr) or WEIGHT_LR
        optimizers.append(torch.optim.Adam(others, rate, fused=True))
    return optimizers
