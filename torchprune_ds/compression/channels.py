"""The stage for channels and heads, which share one vector of scores."""

import torch
from torch import Tensor, nn

from ..channels.cuts import Cuts
from ..channels.gating import Gating
from ..channels.layout import Slice, flags_at
from ..console import Bar
from ..kernels.bits import pack_bits
from ..masking.channels import ChannelScores
from ..model.replicas import Changes, Replica
from ..model.targets import Target, targets_of
from ..patterns.channels import CostName
from ..sharding import sum_over
from .calibration import Calibration
from .distillation import ONE_SHOT_AMOUNT, SCORE_LR, Plan, Student, scores_at, weight_rates
from .divergence import divergence, sampled
from .inputs import gram_matrices
from .layer import Layer
from .layerwise import TINY, refit_to_inputs
from .stage import Stage

IMPORTANCE_BATCHES = 16


class ChannelStage(Stage):
    """The result costs no more than `budget`."""

    def __init__(
        self,
        module: nn.Module,
        targets: list[Target],
        others: list[Target],
        plan: Plan,
        bar: Bar,
        gating: Gating,
        budget: int,
        cost: CostName,
    ) -> None:
        super().__init__(module, targets, others, plan, bar)
        self.gating, self.budget, self.cost = gating, budget, cost
        self.total = gating.channels.costs[cost].total
        self.has_choice = budget < self.total
        # What the model costs as training begins, and the weights that make up for the rest.
        self.first, self.refitted = self.total, dict[Tensor, Tensor]()

    def start(self, dense: Replica, data: Calibration) -> Changes:
        channels = self.gating.channels
        prices = torch.from_numpy(channels.costs[self.cost].of_one_unit().repeat(channels.sizes))
        # A unit is worth the harm of losing it, over what that would save.
        worth = self._fisher(data).double() / prices.clamp(min=1)
        leads = (worth / worth.mean().clamp(min=TINY)).log() / 2
        self.scores = scores_at(leads.float())
        kept = channels.within(self.scores, self.budget, self.cost)
        changes = self._changes(kept)
        if self.trained and self.has_choice:
            gates = [gate for gate in self.gating.gates if gate[0] in self.trained]
            twins = [dense.target(target) for target, _ in gates]
            grams = gram_matrices(dense.module, twins, data.sample, self.ranks)
            self.refitted = _refit(gates, grams, kept)
            changes.values = {old: new.to(old, copy=True) for old, new in self.refitted.items()}
            self.first = max(self.budget, round((1 - ONE_SHOT_AMOUNT) * self.total))
            if self.first != self.budget:
                kept = channels.within(self.scores, self.first, self.cost)
                self.refitted = _refit(gates, grams, kept)
        return changes

    def _fisher(self, data: Calibration) -> Tensor:
        """The divergence's curvature in each gate. Its gradient is zero until a unit goes."""
        self.bar.describe("measuring importance")
        replica = Replica(self.module, self.plan.device)
        source = self._gated(replica, train_weights=False)
        total, generator = torch.zeros_like(source.scores), torch.Generator()
        generator.manual_seed(self.ranks.index)
        for call in data.sample[:IMPORTANCE_BATCHES]:
            output, kind = call.run(replica.module, self.ranks.device), self.plan.outputs
            loss = divergence(output, sampled(output, kind, generator), call, kind)
            total += torch.autograd.grad(loss, source.scores)[0].square()
        if not (total := sum_over(self.ranks.groups, self.ranks.device, total)).isfinite().all():
            raise ValueError("a gradient is NaN or infinite; check the data")
        return total.cpu()

    def _gated(self, replica: Replica, train_weights: bool) -> ChannelScores:
        units = torch.ones(sum(self.gating.channels.sizes), device="cpu")
        source = ChannelScores(self.gating.channels, units, self.total, self.cost, seed=0)
        twins = [replica.target(target) for target, _ in self.gating.gates]
        self.gating.attach(twins, source, [train_weights] * len(twins))
        return source

    def student(self) -> Student:
        replica = self.trainable_replica(self.refitted)
        source = self._gated(replica, self.plan.train_weights)
        source.scores.data.copy_(self.scores)

        def ramp(done: float) -> None:
            source.keep = self.first - round((self.first - self.budget) * done)

        density = self.budget / self.total
        return Student(replica, [source], SCORE_LR, weight_rates(self.trained, density), ramp)

    def masks_of(self, student: Student) -> Changes:
        return self._changes(student.masks[0].kept_units().cpu())

    def _changes(self, kept: Tensor) -> Changes:
        """Every slice of a dropped unit is masked, so that a ticket need store none."""
        cuts = Cuts.of(self.gating.layout, kept)
        changes = Changes()
        for target in targets_of(self.module):
            if target.name in cuts.flags:
                mask = cuts.mask(target.name, target.site.weight.shape)
                changes.masks.append((target, pack_bits(mask).to(target.site.weight.device)))
        names = [target.name for target, _ in changes.masks]
        changes.notes["widths"] = self.gating.channels.describe(kept), names
        return changes


def _refit(
    gates: list[tuple[Target, Slice]], grams: list[Tensor | None], kept: Tensor
) -> dict[Tensor, Tensor]:
    """New values for each weight that loses inputs."""
    return {
        target.site.weight: refit_to_inputs(Layer(target, gram, None), flags)
        for (target, part), gram in zip(gates, grams, strict=True)
        if not (flags := flags_at(kept, part.units)).all()
    }
