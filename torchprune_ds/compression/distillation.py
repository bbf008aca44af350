"""Training a replica's scores, and perhaps its weights, to give the dense model's outputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import unwrap
from ..console import Bar
from ..masking.learned import LearnedMask
from ..masking.starts import BAND, LOG_SCALE
from ..model.axes import fan_in, is_bias
from ..model.patterned import PatternName
from ..model.targets import Target
from ..optim.optimizer import LEAST_WARMUP, Group, MaskOptimizer, warm_start_settings
from ..optim.schedules import WarmupDecay
from ..optim.scores import score_updates
from ..sharding import Ranks, reshard
from ..training.batches import LossFn, Objective, Outcome, batch_size, prediction_of
from ..training.update import Updater
from .calibration import Calibration
from .calls import Call, copied_to
from .divergence import Outputs, divergence
from .layerwise import cubic_ramp

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm

# What a lead of 1 is worth in a score.
LEAD = LOG_SCALE * BAND
# The scores' peak rates, in leads. An entry of an N:M group has few rivals, which lie far apart.
SCORE_LR = 0.02
GROUP_SCORE_LR = 0.06
# A step may change a weight by its size times this over the inputs that its output keeps.
WEIGHT_RATE = 4.0
MOST_WEIGHT_RATE = 0.2
# The statistics of a smaller batch are too noisy to normalise by.
LEAST_NORM_BATCH = 8


@dataclass(frozen=True)
class Plan:
    """The user's choices. ``compress`` describes them."""

    pattern: PatternName
    steps: int
    loss_fn: LossFn | None
    train_weights: bool
    outputs: Outputs
    device: torch.device | None
    autocast: torch.dtype | None
    lr: float | None
    weight_lr: float | None
    # Spreads a replica over the ranks, as FSDP2 does. Otherwise it changes nothing.
    shard: Callable[[nn.Module], nn.Module]
    # The same for a replica that trains, which DDP needs too.
    parallelise: Callable[[nn.Module], nn.Module]


class Distillation(Objective):
    """The divergence of `model` from `teacher`, or the user's loss if there is one."""

    def __init__(self, model: nn.Module, teacher: nn.Module, plan: Plan) -> None:
        super().__init__(model, plan.loss_fn)
        self.teacher, self.plan = teacher, plan

    def __call__(self, call: Call) -> Outcome:
        return Outcome(self._losses(call, wants_both=False)[-1], 1, None)

    def _losses(self, call: Call, wants_both: bool) -> list[Tensor]:
        dense, losses = None, []
        if wants_divergence := wants_both or self.loss_fn is None:
            # First, so that its activations are gone before the pruned model keeps its own.
            with torch.no_grad():
                dense = call.run(self.teacher, self.device)
        output = call.run(self.model, self.device)
        if wants_divergence:
            losses.append(divergence(output, dense, call, self.plan.outputs))
        if self.loss_fn is not None:
            if call.target is None:
                raise ValueError("loss_fn needs labels, but a batch has none")
            loss = self.loss_fn(prediction_of(output), copied_to(call.target, self.device))
            if not isinstance(loss, Tensor) or loss.dim():
                raise TypeError("the loss must be a scalar tensor; reduce it with .mean()")
            losses.append(loss)
        return losses

    @torch.no_grad()
    def measure(self, calls: list[Call], ranks: Ranks) -> list[float]:
        """The mean divergence, and then the mean of the user's loss if there is one."""
        rows = []
        for call in calls:
            size = batch_size(call.args, call.kwargs, None)
            rows.append([size, *(size * float(loss) for loss in self._losses(call, True))])
        examples, *totals = ranks.sum([sum(column) for column in zip(*rows, strict=True)])
        return [total / examples for total in totals]


def weight_rates(pruned: list[Target], others: list[Target], density: float) -> list[float]:
    """An output's many weights all step its value the same way, so each must step the less."""
    rates = [
        float(target.site.weight.detach().float().square().mean().sqrt())
        * min(WEIGHT_RATE / max(density * fan_in(target.site), 1), MOST_WEIGHT_RATE)
        for target in pruned
    ]
    of_matrices = [r for r, t in zip(rates, pruned, strict=True) if not is_bias(t.site)] or rates
    return rates + [math.fsum(of_matrices) / len(of_matrices)] * len(others)


def train(
    objective: Distillation,
    pruned: list[Target],
    rates: list[tuple[Target, float]],
    data: Calibration,
    keep: int | None,
    bar: Bar,
) -> None:
    """A shared budget falls to `keep` over the first half. `rates` are for the weights."""
    plan, student = objective.plan, objective.model
    masks = [mask for t in pruned if isinstance(mask := t.site.masking, LearnedMask)]
    updates = score_updates(masks, {target.site.masking: target.site for target in pruned})
    lr = plan.lr or (GROUP_SCORE_LR if keep is None else SCORE_LR)
    settings = warm_start_settings(lr * LEAD, plan.steps)
    groups: list[Group] = [{"params": [mask.scores for mask in masks], **settings}]
    for target, rate in rates:
        params: Any = list(target.site.originals.values())
        groups.append({"params": params, "lr": rate, "least_warmup": LEAST_WARMUP})
    optimizer = MaskOptimizer(groups, [[updates[mask] for mask in masks]])
    schedule = WarmupDecay(optimizer, plan.steps)
    updater = Updater(objective, optimizer, Ranks(student), plan.autocast, None)
    norms = [module for module in unwrap(student).modules() if isinstance(module, BatchNorm)]
    budget = masks[0].budget
    first = budget.keep if budget else 0
    for step, call in zip(range(plan.steps), data.stream, strict=False):
        schedule.go_to(step, plan.steps)
        if budget and keep is not None and budget.keep != keep:
            budget.resize(first - round((first - keep) * cubic_ramp(2 * (step + 1) / plan.steps)))
        for norm in norms:
            norm.train(batch_size(call.args, call.kwargs, None) >= LEAST_NORM_BATCH)
        loss, _ = updater.backward([call])
        updater.check_gradients()
        updater.update(skip=False)
        bar.describe(f"step {step + 1}, loss {loss:.4g}")
        bar.advance()
    reshard(student)
