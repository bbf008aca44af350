"""The stage for entries, N:M groups and blocks, in which each tensor has scores of its own."""

import math

import torch
from torch import Tensor, nn

from ..console import Bar
from ..kernels.bits import pack_bits
from ..masking.learned import build_masks
from ..masking.starts import FLOOR
from ..model.attach import attach
from ..model.export import current_masks
from ..model.patterned import pattern_of
from ..model.prunable import is_language_model
from ..model.replicas import Changes, Replica
from ..model.targets import Target
from ..patterns.selection import top_k_mask
from .calibration import Calibration
from .distillation import (
    MOST_LEAD,
    ONE_SHOT_AMOUNT,
    SCORE_LR,
    Plan,
    Student,
    scores_at,
    weight_rates,
)
from .inputs import gram_matrices
from .layer import Layer
from .layerwise import Solution, solve
from .stage import Stage
from .whitening import WhitenedMask, Whitener

# A tensor's first density falls as this power of its size.
SIZE_PENALTY = 0.15
# The few rivals in a frozen N:M group lie further apart.
GROUP_SCORE_LR = 0.04


class EntryStage(Stage):
    """It keeps `keep` units, unless the pattern decides that."""

    def __init__(
        self,
        module: nn.Module,
        targets: list[Target],
        others: list[Target],
        plan: Plan,
        bar: Bar,
        keep: int | None,
    ) -> None:
        super().__init__(module, targets, others, plan, bar)
        self.patterns = [pattern_of(target, plan.pattern) for target in targets]
        self.sizes = [t.site.weight.numel() // self.patterns[0].unit_size for t in targets]
        self.keep, self.units = keep, sum(self.sizes)
        self.has_choice = keep not in (0, self.units)
        # How many units training begins with.
        self.first = None if keep is None else max(keep, round((1 - ONE_SHOT_AMOUNT) * self.units))

    def start(self, dense: Replica, data: Calibration) -> Changes:
        self.bar.describe("measuring inputs")
        twins = list(map(dense.target, self.targets))
        grams = gram_matrices(dense.module, twins, data.sample, self.ranks)
        self.solutions, changes = self._solve(grams, self.keep), Changes()
        for place, (target, solution) in enumerate(zip(self.targets, self.solutions, strict=True)):
            weight, pattern, mask = target.site.weight, self.patterns[place], solution.leads > 0
            if (count := pattern.fixed_count(weight.shape)) is not None:
                mask = pattern.mask(
                    weight.shape, *pattern.select(scores_at(solution.leads), None, count)
                )
            changes.masks.append((target, pack_bits(mask)))
            if solution.weight is not None:
                changes.values[weight] = torch.where(mask, solution.weight.to(weight), weight.data)
        if self.first != self.keep and self.plan.steps:
            self.solutions.clear()
            self.solutions = self._solve(grams, self.first)
        self.whiteners: list[Whitener | None] = [None] * len(self.targets)
        # Elsewhere it was seen to do harm: in an MLP on pixels, and with weights that train.
        if self.plan.steps and not self.trained and is_language_model(self.module):
            for place, target in enumerate(self.targets):
                if (layer := Layer(target, grams.pop(0), None)).is_correlated:
                    self.whiteners[place] = Whitener(layer)
        return changes

    def _solve(self, grams: list[Tensor | None], keep: int | None) -> list[Solution]:
        solutions = []
        for target, gram, share in zip(self.targets, grams, self._shares(keep), strict=True):
            self.bar.describe(f"solving {target.name}")
            refit = self.plan.train_weights and not target.site.beneath
            solutions.append(solve(Layer(target, gram, self.plan.pattern), share, refit))
        return solutions

    def _shares(self, keep: int | None) -> list[int]:
        if keep is not None:
            return first_split(self.sizes, keep)
        pairs = zip(self.patterns, self.targets, strict=True)
        return [pattern.fixed_count(target.site.weight.shape) or 0 for pattern, target in pairs]

    def student(self) -> Student:
        """It uses up what the start has left, so that the memory serves the training."""
        pairs = zip(self.targets, self.solutions, strict=True)
        replica = self.trainable_replica(
            {t.site.weight: s.weight for t, s in pairs if s.weight is not None}
        )
        twins, keep, first = list(map(replica.target, self.targets)), self.keep, self.first
        masks = build_masks(
            WhitenedMask,
            [twin.site.weight for twin in twins],
            ["random"] * len(twins),
            None if first is None else (self.units - first) * self.patterns[0].unit_size,
            seed=0,
            train_weights=self.plan.train_weights,
            patterns=self.patterns,
        )
        density = sum(self._shares(keep)) / self.units
        for twin, mask in zip(twins, masks, strict=True):
            leads = mask.pattern.reduce(self.solutions.pop(0).leads) / mask.pattern.unit_size
            if keep is not None:
                # These keep the tensor alive, whatever the others gain.
                floor = top_k_mask(leads, math.ceil(FLOOR * density * leads.numel()))
                leads.masked_fill_(floor, MOST_LEAD)
            mask.scores.data.copy_(scores_at(leads))
            mask.warm_start, mask.whitener = True, self.whiteners.pop(0)
            attach(twin.sites, mask)

        def ramp(done: float) -> None:
            if (budget := masks[0].budget) and first is not None and keep is not None:
                budget.resize(first - round((first - keep) * done))

        lr = GROUP_SCORE_LR if keep is None and not self.trained else SCORE_LR
        return Student(replica, masks, lr, weight_rates(self.trained, density), ramp)

    def masks_of(self, student: Student) -> Changes:
        found = current_masks(map(student.replica.target, self.targets))
        pairs = zip(self.targets, found, strict=True)
        return Changes([(t, pack_bits(mask).to(t.site.weight.device)) for t, (_, mask) in pairs])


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
