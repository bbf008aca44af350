"""Training a replica's scores, and perhaps its weights, to give the dense model's outputs."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..console import Bar
from ..masking.learned import LearnedMask
from ..masking.starts import BAND, LOG_SCALE, THRESHOLD
from ..model.axes import fan_in, is_bias
from ..model.patterned import PatternName
from ..model.replicas import Replica, stored_in
from ..model.targets import Target
from ..optim.optimizer import (
    LEAST_WARMUP,
    TRAINED_WEIGHT_LR,
    Group,
    MaskOptimizer,
    warm_start_settings,
)
from ..optim.schedules import WarmupDecay
from ..optim.scores import score_updates
from ..sharding import Ranks, reshard
from ..training.batches import LossFn, Objective, Outcome, batch_size, prediction_of
from ..training.calls import Call, copied_to
from ..training.update import Updater
from .calibration import Calibration
from .divergence import Outputs, divergence
from .layerwise import cubic_ramp

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm

# What a lead of 1 is worth in a score.
LEAD = LOG_SCALE * BAND
# The scores' peak rate, in leads.
SCORE_LR = 0.02
# A start can be trusted up to this amount. The rest is removed while the masks train.
ONE_SHOT_AMOUNT = 0.5
# Scores stay positive within this lead.
MOST_LEAD = 20.0
# In units of a tensor's typical weight, at half density, and over the root of the fan-in.
WEIGHT_RATE = 0.04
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


class Student(NamedTuple):
    replica: Replica
    masks: Sequence[LearnedMask]
    # The default peak rates: of the scores in leads, and of each target that trains.
    lr: float
    weight_rates: list[float]
    # Is told what share of the pruning is to be done by the next step.
    ramp: Callable[[float], None]


def scores_at(leads: Tensor) -> Tensor:
    return leads.clamp(-MOST_LEAD, MOST_LEAD).mul_(LEAD).add_(THRESHOLD)


def weight_rates(targets: list[Target], density: float) -> list[float]:
    """Survivors have to move the further, the more that each of them stands in for."""
    burden = ((1 - density) / max(density, 1e-9)) ** 1.5
    rates = {
        place: float(target.site.weight.detach().float().square().mean().sqrt())
        * min(WEIGHT_RATE * burden / fan_in(target.site) ** 0.5, MOST_WEIGHT_RATE)
        for place, target in enumerate(targets)
        if not is_bias(target.site)
    }
    usual = statistics.fmean(rates.values() or [TRAINED_WEIGHT_LR])
    return [rates.get(place, usual) for place in range(len(targets))]


def train(
    objective: Distillation, student: Student, trained: list[Target], data: Calibration, bar: Bar
) -> None:
    """The pruning that the start has left is done over the first half of the steps."""
    plan, model, masks = objective.plan, objective.model, student.masks
    updates = score_updates(list(masks), {})
    settings = warm_start_settings((plan.lr or student.lr) * LEAD, plan.steps)
    groups: list[Group] = [{"params": [mask.scores for mask in masks], **settings}]
    for target, rate in zip(trained, student.weight_rates, strict=True):
        settings = {"lr": plan.weight_lr or rate, "least_warmup": LEAST_WARMUP}
        groups.append({"params": stored_in([target]), **settings})
    optimizer = MaskOptimizer(groups, [[updates[mask] for mask in masks]])
    schedule = WarmupDecay(optimizer, plan.steps)
    updater = Updater(objective, optimizer, Ranks(model), plan.autocast, None)
    norms, done = [module for module in model.modules() if isinstance(module, BatchNorm)], 0.0
    for step, call in zip(range(plan.steps), data.stream, strict=False):
        schedule.go_to(step, plan.steps)
        if done < 1:
            student.ramp(done := cubic_ramp(2 * (step + 1) / plan.steps))
        for norm in norms:
            norm.train(batch_size(call.args, call.kwargs, None) >= LEAST_NORM_BATCH)
        loss, _ = updater.backward([call])
        updater.check_gradients()
        updater.update(skip=False)
        bar.describe(f"step {step + 1}, loss {loss:.4g}")
        bar.advance()
    reshard(model)
