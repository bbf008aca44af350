"""Pruning one module, a block or a whole model: a start, training, and the better of the two."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..console import Bar
from ..kernels.bits import pack_bits
from ..masking import starts
from ..masking.learned import LearnedMask, build_masks
from ..model.attach import attach
from ..model.export import current_masks
from ..model.patterned import pattern_of
from ..model.targets import Target
from ..patterns.selection import top_k_mask
from ..sharding import Ranks, gathered, sum_over
from .calibration import Calibration
from .distillation import LEAD, BatchNorm, Distillation, Plan, train, weight_rates
from .inputs import gram_matrices
from .layer import Layer
from .layerwise import Solution, solve
from .replicas import Changes, Replica, stored_in

# A start can be trusted up to this amount. The rest is removed while the masks train.
ONE_SHOT_AMOUNT = 0.5
# A tensor's first density falls as this power of its size.
SIZE_PENALTY = 0.15
# Scores stay positive within this lead.
MOST_LEAD = 20.0


class Measured(NamedTuple):
    changes: Changes
    # As ``Distillation.measure`` gives them. The last decides.
    losses: list[float]


class Stage:
    """`targets` are pruned, and `others` train beside them. All are of `module`."""

    def __init__(
        self, module: nn.Module, targets: list[Target], others: list[Target], plan: Plan, bar: Bar
    ) -> None:
        self.module, self.targets, self.others = module, targets, others
        self.plan, self.bar = plan, bar
        self.patterns = [pattern_of(target, plan.pattern) for target in targets]
        self.units = sum(t.site.weight.numel() for t in targets) // self.patterns[0].unit_size

    def run(
        self, data: Calibration, keep: int | None, ranks: Callable[[nn.Module], Ranks]
    ) -> tuple[Measured, Measured]:
        """The start, and the result. They keep `keep` units, unless the pattern decides that."""
        dense = Replica(self.module, self.plan.device)
        twins, teacher = list(map(dense.target, self.targets)), self.plan.shard(dense.module)
        self.ranks = ranks(teacher)

        def measured(changes: Changes) -> Measured:
            pruned = self.plan.shard(Replica(self.module, self.plan.device, changes).module)
            objective = Distillation(pruned, teacher, self.plan)
            return Measured(changes, objective.measure(data.held_out, self.ranks))

        self.bar.describe("measuring inputs")
        grams = gram_matrices(teacher, twins, data.sample, self.ranks)
        solutions = self._solve(grams, keep)
        changes = self._changes_of(solutions)
        start = measured(changes) if data.held_out else Measured(changes, [])
        self.bar.advance(len(self.targets))
        if not (self.plan.steps and data.sample and data.held_out) or keep in (0, self.units):
            self.bar.advance(self.plan.steps)
            return start, start
        first = None if keep is None else max(keep, round((1 - ONE_SHOT_AMOUNT) * self.units))
        if first != keep:
            solutions = self._solve(grams, first)
        del grams
        end = measured(self._train(solutions, first, keep, teacher, data))
        return start, end if end.losses[-1] < start.losses[-1] else start

    def _solve(self, grams: list[Tensor | None], keep: int | None) -> list[Solution]:
        sizes = [t.site.weight.numel() // self.patterns[0].unit_size for t in self.targets]
        shares, solutions = None if keep is None else first_split(sizes, keep), []
        for place, target in enumerate(self.targets):
            self.bar.describe(f"solving {target.name}")
            layer = Layer(target, grams[place], self.plan.pattern)
            share = shares[place] if shares else layer.pattern.fixed_count(layer.weight.shape)
            refit = self.plan.train_weights and not target.site.beneath
            solutions.append(solve(layer, share or 0, refit))
        return solutions

    def _scores(self, place: int, solution: Solution, keep: int | None = None) -> Tensor:
        pattern = self.patterns[place]
        leads = (pattern.reduce(solution.leads) / pattern.unit_size).clamp_(-MOST_LEAD, MOST_LEAD)
        if keep is not None:
            # These keep the tensor alive, whatever the others gain.
            floor = math.ceil(starts.FLOOR * keep / self.units * leads.numel())
            leads.masked_fill_(top_k_mask(leads, floor), MOST_LEAD)
        return leads.mul_(LEAD).add_(starts.THRESHOLD)

    def _changes_of(self, solutions: list[Solution]) -> Changes:
        changes = Changes()
        for place, (target, solution) in enumerate(zip(self.targets, solutions, strict=True)):
            weight, pattern, mask = target.site.weight, self.patterns[place], solution.leads > 0
            if (count := pattern.fixed_count(weight.shape)) is not None:
                scores = self._scores(place, solution)
                mask = pattern.mask(weight.shape, *pattern.select(scores, None, count))
            changes.masks.append((target, pack_bits(mask)))
            if solution.weight is not None:
                changes.values[weight] = torch.where(mask, solution.weight.to(weight), weight.data)
        return changes

    def _train(
        self,
        solutions: list[Solution],
        first: int | None,
        keep: int | None,
        teacher: nn.Module,
        data: Calibration,
    ) -> Changes:
        plan = self.plan
        trained = self.targets + self.others if plan.train_weights else []
        student = self._student(solutions, trained, first, keep)
        pruned, twins = list(map(student.target, self.targets)), list(map(student.target, trained))
        density = sum(
            pattern.fixed_count(target.site.weight.shape) or 0
            for target, pattern in zip(self.targets, self.patterns, strict=True)
        )
        rates = weight_rates(self.targets, self.others, (keep or density) / self.units)
        rated = [(twin, plan.weight_lr or rate) for twin, rate in zip(twins, rates, strict=False)]
        objective = Distillation(plan.parallelise(student.module), teacher, plan)
        train(objective, pruned, rated, data, keep, self.bar)
        changes = Changes()
        for target, (_, mask) in zip(self.targets, current_masks(pruned), strict=True):
            changes.masks.append((target, pack_bits(mask).to(target.site.weight.device)))
        for tensor, value in zip(stored_in(trained), stored_in(twins), strict=True):
            changes.values[tensor] = gathered(value.detach()).to(tensor)
        for norm, twin in student.twins.items():
            for name, tensor in norm.named_buffers() if isinstance(norm, BatchNorm) else ():
                total = sum_over(self.ranks.groups, self.ranks.device, twin.get_buffer(name))
                changes.values[tensor] = (total / self.ranks.count).to(tensor)
        return changes

    def _student(
        self, solutions: list[Solution], trained: list[Target], first: int | None, keep: int | None
    ) -> Replica:
        """It uses up `solutions`, so that their memory serves the training."""
        refitted = {
            target.site.weight: solution.weight
            for target, solution in zip(self.targets, solutions, strict=True)
            if solution.weight is not None
        }
        # Small updates would be rounded away in half precision.
        values = {
            tensor: refitted.get(tensor, tensor.detach()).to(
                torch.promote_types(tensor.dtype, torch.float32), copy=tensor not in refitted
            )
            for tensor in stored_in(trained)
        }
        student = Replica(self.module, self.plan.device, Changes([], values))
        for tensor in stored_in(map(student.target, trained)):
            tensor.requires_grad_(True)
        twins = list(map(student.target, self.targets))
        amount = None if first is None else (self.units - first) * self.patterns[0].unit_size
        masks = build_masks(
            LearnedMask,
            [twin.site.weight for twin in twins],
            ["random"] * len(twins),
            amount,
            seed=0,
            train_weights=self.plan.train_weights,
            patterns=self.patterns,
        )
        for place, (twin, mask) in enumerate(zip(twins, masks, strict=True)):
            mask.scores.data.copy_(self._scores(place, solutions.pop(0), keep))
            mask.warm_start = True
            attach(twin.sites, mask)
        if masks[0].budget is not None:
            masks[0].budget.renew()
        return student


def first_split(sizes: list[int], keep: int) -> list[int]:
    """How many units each tensor starts with. A small one is cheap to spare."""
    shares, waiting = [0] * len(sizes), sorted(range(len(sizes)), key=sizes.__getitem__)
    claims = [size ** (1 - SIZE_PENALTY) for size in sizes]
    for turn, place in enumerate(waiting):
        rest = waiting[turn + 1 :]
        fair = math.ceil(keep * claims[place] / (claims[place] + sum(claims[i] for i in rest)))
        shares[place] = min(fair, sizes[place], keep)
        keep -= shares[place]
    return shares
