"""What ``fit`` shows to its caller and its hooks."""

from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass
class History:
    """One value an epoch. Accuracies stay empty unless the task is classification."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    density: dict[str, list[float]] = field(default_factory=dict)
    # With `keep_best` or `patience`, the index of the epoch that the model is left at.
    best_epoch: int | None = None


@dataclass(slots=True)
class State:
    """What a :class:`Hook` sees. `step` counts complete updates, and `epoch` complete epochs."""

    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    epochs: int
    # None during the first epoch over batches that have no length.
    steps_per_epoch: int | None
    step: int = 0
    epoch: int = 0
    # Of the latest step, on this rank.
    loss: float | None = None
    skip_update: bool = False
    # Set this, on every rank, to end the epoch after this step and train no further.
    stop: bool = False
    history: History = field(default_factory=History)

    @property
    def total_steps(self) -> int | None:
        return self.steps_per_epoch and self.steps_per_epoch * self.epochs

    @property
    def known_progress(self) -> float:
        """The fraction of training that is done."""
        if self.total_steps is None:
            raise ValueError("this schedule needs batches with a length, or steps_per_epoch")
        return self.step / self.total_steps


class Hook:
    """Subclass this and override any method to take part in :func:`fit`."""

    def before_step(self, state: State) -> None:
        """Before the forward pass."""

    def after_backward(self, state: State) -> None:
        """The gradients are ready, and not yet clipped. ``state.skip_update`` skips the update."""

    def after_step(self, state: State) -> None:
        """After the update."""

    def after_epoch(self, state: State) -> None:
        """After validation, with ``state.history`` up to date."""
