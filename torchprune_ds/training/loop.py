"""The one training loop."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..console import progress_bar
from ..model.summary import summary
from ..optim.schedules import rate_factor
from ..optim.scores import ScoreOptimizer, default_optimizers
from ..patterns.amounts import check_positive
from ..sharding import Ranks
from .batches import LossFn, Objective
from .evaluation import Tally, evaluate, in_mode
from .guard import StepGuard

LABEL_SMOOTHING = 0.1
# What an epoch is taken to be if the batches have no length.
USUAL_EPOCH = 500


@dataclass
class History:
    """One value an epoch. Accuracies stay empty unless the task is classification."""

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_accuracy: list[float] = field(default_factory=list)
    density: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class State:
    """What a :class:`Hook` sees. `step` and `epoch` count those that are complete."""

    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    epochs: int
    # None during the first epoch over batches that have no length.
    steps_per_epoch: int | None
    step: int = 0
    epoch: int = 0
    skip_update: bool = False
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
        """The gradients are ready. Set ``state.skip_update`` to leave this update out."""

    def after_step(self, state: State) -> None:
        """After the update."""

    def after_epoch(self, state: State) -> None:
        """After validation, with ``state.history`` up to date."""


def fit(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    epochs: int,
    loss_fn: LossFn | None = None,
    validation: Iterable[Any] | None = None,
    lr: float | None = None,
    weight_lr: float | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    steps_per_epoch: int | None = None,
    hooks: Sequence[Hook] = (),
    progress: bool = True,
) -> History:
    """Train whatever is trainable in `model`, on its device, with warm-up and decay of the rate.

    A model in eval mode trains in training mode. One that is in training mode already keeps any
    parts that are in eval mode, such as frozen BatchNorm layers.

    Args:
        model: a masked or plain model. It may be compiled, or wrapped by DDP or FSDP2.
        batches: an iterable of ``(*inputs, target)``, or of dicts with the target under
            ``"labels"``, ``"label"``, ``"targets"``, ``"target"`` or ``"y"``.
        epochs: the number of passes over `batches`.
        loss_fn: called as ``loss_fn(output, target)``. The default is the model's own loss if it
            returns one, and otherwise cross-entropy with label smoothing of 0.1.
        validation: batches to evaluate after every epoch.
        lr: the peak rate of the scores, or of the weights if there are no scores. For scores it
            defaults to 0.012 / √steps, or a sixth of that after a dense or given start in a model
            without BatchNorm.
        weight_lr: the peak rate of every other trainable parameter, by default 0.001.
        optimizer: your own, in place of those two. Its rates are the peaks, and are restored.
        steps_per_epoch: end an epoch after this many batches, drawing on from where the last ended.
        hooks: :class:`Hook` objects.
        progress: show a bar if there is a terminal or a notebook.

    Raises:
        RuntimeError: if a loss or a gradient is not finite. The model is then as it was before
            that step.
    """
    check_positive(epochs=epochs, steps_per_epoch=steps_per_epoch)
    for label, data in (
        ("batches", None if steps_per_epoch else batches),
        ("validation", validation),
    ):
        if epochs > 1 and isinstance(data, Iterator):
            raise ValueError(
                f"{label} would be used up after one epoch; pass a list or a DataLoader"
            )
    if optimizer is not None and (lr is not None or weight_lr is not None):
        raise ValueError("give either an optimizer or learning rates, not both")
    ranks, steps = Ranks(model), planned_steps(batches, epochs, steps_per_epoch)
    optimizers = [optimizer] if optimizer else default_optimizers(model, lr, weight_lr, steps)
    state = State(model, optimizers, epochs, steps_per_epoch or _length(batches))
    objective = Objective(model, loss_fn, LABEL_SMOOTHING)
    guard = StepGuard(model, optimizers, ranks)
    with (
        in_mode(model, training=True),
        torch.enable_grad(),
        _peak_rates(optimizers) as peaks,
        progress_bar("training", state.total_steps, progress) as bar,
    ):
        for epoch_batches in itertools.islice(_epochs(batches, steps_per_epoch), epochs):
            tally = Tally(ranks)
            for batch in epoch_batches:
                for owner, group, peak in peaks:
                    for_scores = isinstance(owner, ScoreOptimizer)
                    group["lr"] = peak * rate_factor(state.step, state.total_steps, for_scores)
                _step(state, objective, guard, batch, tally, hooks)
                bar.advance()
            bar.describe(_end_epoch(state, tally, validation, loss_fn))
            for hook in hooks:
                hook.after_epoch(state)
    return state.history


def _step(
    state: State,
    objective: Objective,
    guard: StepGuard,
    batch: Any,
    tally: Tally,
    hooks: Sequence[Hook],
) -> None:
    for hook in hooks:
        hook.before_step(state)
    with guard.restoring_buffers():
        outcome = objective(batch)
        # Even for a bad loss, since the other ranks wait in their own backward pass.
        outcome.loss.backward()
        guard.check_forward(outcome.loss)
        state.skip_update = False
        for hook in hooks:
            hook.after_backward(state)
        if not state.skip_update:
            guard.check_gradients()
    tally.add(outcome)
    for optimizer in state.optimizers:
        if not state.skip_update:
            optimizer.step()
        optimizer.zero_grad()
    # Inside autocast, the next forward pass would reuse its casts of the old weights.
    torch.clear_autocast_cache()
    state.step += 1
    for hook in hooks:
        hook.after_step(state)


def _end_epoch(
    state: State, tally: Tally, validation: Iterable[Any] | None, loss_fn: LossFn | None
) -> str:
    """Bring the history up to date, and return a line for the progress bar."""
    state.epoch += 1
    state.steps_per_epoch = state.steps_per_epoch or state.step
    history, metrics = state.history, tally.result()
    history.loss.append(metrics.loss)
    history.accuracy += [] if metrics.accuracy is None else [metrics.accuracy]
    if validation is not None:
        metrics = evaluate(state.model, validation, loss_fn)
        history.validation_loss.append(metrics.loss)
        history.validation_accuracy += [] if metrics.accuracy is None else [metrics.accuracy]
    for name, density in summary(state.model).densities.items():
        history.density.setdefault(name, []).append(density)
    return f"epoch {state.epoch}/{state.epochs}, {metrics}"


def planned_steps(batches: Iterable[Any], epochs: int, steps_per_epoch: int | None = None) -> int:
    return epochs * (steps_per_epoch or _length(batches) or USUAL_EPOCH)


def _length(batches: Iterable[Any]) -> int | None:
    # A DataLoader over an iterable dataset has __len__, but may raise from it.
    with contextlib.suppress(TypeError):
        return len(batches) or None  # type: ignore[arg-type]
    return None


def _epochs(batches: Iterable[Any], steps: int | None) -> Iterator[Iterable[Any]]:
    def one_pass(index: int) -> Iterator[Any]:
        # Without this, a DistributedSampler repeats its first order.
        if hasattr(sampler := getattr(batches, "sampler", None), "set_epoch"):
            sampler.set_epoch(index)  # type: ignore[union-attr]
        count = 0
        for count, batch in enumerate(batches, 1):  # noqa: B007
            yield batch
        if not count:
            raise ValueError("batches is empty, or was used up before training ended")

    passes = map(one_pass, itertools.count())
    if steps is None:
        return passes
    stream = itertools.chain.from_iterable(passes)
    return (itertools.islice(stream, steps) for _ in itertools.count())


@contextlib.contextmanager
def _peak_rates(
    optimizers: list[torch.optim.Optimizer],
) -> Iterator[list[tuple[torch.optim.Optimizer, dict[str, Any], float]]]:
    peaks = [(owner, group, group["lr"]) for owner in optimizers for group in owner.param_groups]
    for optimizer in optimizers:
        optimizer.zero_grad()
    try:
        yield peaks
    finally:
        for optimizer in optimizers:
            optimizer.zero_grad()
        for _, group, peak in peaks:
            group["lr"] = peak
