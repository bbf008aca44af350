"""Pruning one module, a block or a whole model: a start, training, and the better of the two."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..console import Bar
from ..model.replicas import Changes, Replica, stored_in
from ..model.targets import Target
from ..sharding import Ranks, gathered, sum_over
from .calibration import Calibration
from .distillation import BatchNorm, Distillation, Plan, Student, train


class Measured(NamedTuple):
    changes: Changes
    # As ``Distillation.measure`` gives them. The last decides.
    losses: list[float]


class Stage(ABC):
    """`targets` are pruned, and `others` may train beside them. All are of `module`."""

    ranks: Ranks
    # Whether training could change the masks.
    has_choice = True

    def __init__(
        self, module: nn.Module, targets: list[Target], others: list[Target], plan: Plan, bar: Bar
    ) -> None:
        self.module, self.targets, self.plan, self.bar = module, targets, plan, bar
        self.trained = targets + others if plan.train_weights else []

    @abstractmethod
    def start(self, dense: Replica, data: Calibration) -> Changes:
        """The best result that there is without training."""

    @abstractmethod
    def student(self) -> Student:
        """A replica under live masks."""

    @abstractmethod
    def masks_of(self, student: Student) -> Changes:
        """What the student has learned, apart from its weights."""

    def run(
        self, data: Calibration, ranks_of: Callable[[nn.Module], Ranks]
    ) -> tuple[Measured, Measured]:
        """The start, and the result."""
        plan, dense = self.plan, Replica(self.module, self.plan.device)
        self.ranks = ranks_of(plan.shard(dense.module))

        def measured(changes: Changes) -> Measured:
            pruned = plan.shard(Replica(self.module, plan.device, changes).module)
            objective = Distillation(pruned, dense.module, plan)
            return Measured(changes, objective.measure(data.held_out, self.ranks))

        changes = self.start(dense, data)
        start = measured(changes) if data.held_out else Measured(changes, [])
        self.bar.advance(len(self.targets))
        if not (plan.steps and data.sample and data.held_out and self.has_choice):
            self.bar.advance(plan.steps)
            return start, start
        end = measured(self._train(dense.module, data))
        return start, end if end.losses[-1] < start.losses[-1] else start

    def trainable_replica(self, refitted: dict[Tensor, Tensor]) -> Replica:
        # Small updates would be rounded away in half precision.
        values = {
            tensor: refitted.get(tensor, tensor.detach()).to(
                torch.promote_types(tensor.dtype, torch.float32), copy=tensor not in refitted
            )
            for tensor in stored_in(self.trained)
        }
        replica = Replica(self.module, self.plan.device, Changes([], values))
        for tensor in stored_in(map(replica.target, self.trained)):
            tensor.requires_grad_(True)
        return replica

    def _train(self, teacher: nn.Module, data: Calibration) -> Changes:
        student = self.student()
        twins = list(map(student.replica.target, self.trained))
        objective = Distillation(self.plan.parallelise(student.replica.module), teacher, self.plan)
        train(objective, student, twins, data, self.bar)
        changes = self.masks_of(student)
        for tensor, value in zip(stored_in(self.trained), stored_in(twins), strict=True):
            changes.values[tensor] = gathered(value.detach()).to(tensor)
        for norm, twin in student.replica.twins.items():
            for name, tensor in (
                norm.named_buffers(recurse=False) if isinstance(norm, BatchNorm) else ()
            ):
                total = sum_over(self.ranks.groups, self.ranks.device, twin.get_buffer(name))
                changes.values[tensor] = (total / self.ranks.count).to(tensor)
        return changes
