"""``compress(blockwise=True)``: a stage for each block, on the outputs of those before it."""

import dataclasses
import itertools

from torch import nn

from ..console import Bar
from ..model.prunable import entries_in
from ..model.replicas import Changes
from ..model.targets import Target
from ..sharding import Ranks
from .blocks import Walk, free_replicas_of
from .calibration import Calibration
from .distillation import Distillation, Plan
from .entries import EntryStage
from .stage import Measured


def prune_by_blocks(
    model: nn.Module,
    targets: list[Target],
    vectors: list[Target],
    plan: Plan,
    bar: Bar,
    keep: int | None,
    data: Calibration,
) -> Measured:
    walk = Walk(model, targets, data.sample[0], plan.device)
    bar.resize(len(targets) + plan.steps * len(walk.blocks))
    block_plan, total = dataclasses.replace(plan, outputs="features"), entries_in(targets)
    done, count = 0, len(data.held_out)
    for block, calls in walk(data.held_out + data.sample):
        inside = set(block.module.modules())
        own = [target for target in vectors if all(s.module in inside for s in target.sites)]
        # Rounding the running total keeps the sum exact.
        before, done = done, done + entries_in(block.targets)
        share = None if keep is None else keep * done // total - keep * before // total
        sample = calls[count:]
        block_data = Calibration(calls[:count], sample, itertools.cycle(sample), len(sample))
        stage = EntryStage(block.module, block.targets, own, block_plan, bar, share)
        walk.changes.update(stage.run(block_data, Ranks)[1].changes)
        del stage
        free_replicas_of(block.module)
    objective = Distillation(walk.whole(walk.changes), walk.whole(Changes()), plan)
    return Measured(walk.changes, objective.measure(data.held_out, Ranks(model)))
