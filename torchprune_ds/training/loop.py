"""The one training loop, as its callers see it."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..console import progress_bar
from ..files import PathLike, check_writable
from ..optim.optimizer import MaskOptimizer, make_optimizer
from ..optim.schedules import WarmupDecay
from ..patterns.amounts import check_positive
from ..sharding import Ranks
from .batches import LossFn, Objective
from .best import Best, Monitor
from .evaluation import evaluate, in_mode
from .feed import Feed, Randomness, length_of
from .run import Run
from .state import History, Hook, State
from .update import Updater

LABEL_SMOOTHING = 0.1
# What an epoch is taken to be if the batches have no length.
USUAL_EPOCH = 500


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
    accumulate: int = 1,
    max_grad_norm: float | None = None,
    autocast: torch.dtype | None = None,
    keep_best: bool = False,
    patience: int | None = None,
    monitor: Monitor = "loss",
    checkpoint: PathLike | None = None,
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
        lr: the peak rate of the scores, as in :func:`make_optimizer`.
        weight_lr: the peak rate of every other trainable parameter, likewise.
        optimizer: your own, in place of that one. Its rates are the peaks, and are restored.
        steps_per_epoch: end an epoch after this many updates, drawing on from where the last ended.
        accumulate: the batches in one update. Each counts by its number of examples.
        max_grad_norm: clip the joint norm of all the gradients to this.
        autocast: ``torch.bfloat16`` or ``torch.float16``, for mixed precision in training.
        keep_best: leave the model as it was after the epoch with the best validation result.
        patience: stop after this many epochs without a better one, and keep the best.
        monitor: that result, ``"loss"`` or ``"accuracy"``.
        checkpoint: a file to write after every epoch and on Ctrl-C. If it exists, training resumes
            from it, and ends as it would have without the break.
        hooks: :class:`Hook` objects.
        progress: show a bar if there is a terminal or a notebook.

    Raises:
        RuntimeError: if a loss or a gradient is not finite. The model is then as it was before
            that step.
    """
    check_positive(epochs=epochs, steps_per_epoch=steps_per_epoch, accumulate=accumulate)
    check_positive(patience=patience)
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
    if monitor not in ("loss", "accuracy"):
        raise ValueError(f'monitor must be "loss" or "accuracy", got {monitor!r}')
    best = Best(monitor, patience) if keep_best or patience else None
    if best is not None and validation is None:
        raise ValueError("keep_best and patience need validation batches")
    ranks, path = Ranks(model), None if checkpoint is None else check_writable(checkpoint)
    if optimizer is None:
        steps = planned_steps(batches, epochs, steps_per_epoch, accumulate)
        optimizer, _ = make_optimizer(model, steps, lr=lr, weight_lr=weight_lr)
    objective = Objective(model, loss_fn, LABEL_SMOOTHING)
    updater = Updater(objective, optimizer, ranks, autocast, max_grad_norm)
    state = State(model, [optimizer], epochs, steps_per_epoch or _steps_in(batches, accumulate))
    feed = Feed(batches, None if path is None else Randomness(batches, ranks.device))
    validate = (
        None if validation is None else functools.partial(evaluate, model, validation, loss_fn)
    )
    with in_mode(model, training=True), torch.enable_grad(), _scheduled(optimizer) as scheduler:
        settings = {
            "epochs": epochs,
            "batches": length_of(batches),
            "steps_per_epoch": steps_per_epoch,
            "accumulate": accumulate,
            "max_grad_norm": max_grad_norm,
            "autocast": str(autocast),
            "monitor": best and monitor,
            "patience": patience,
            "optimizer": type(optimizer).__name__,
            "rates": [float(rate) for rate in scheduler.base_lrs],
            "ranks": ranks.count,
        }
        run = Run(state, feed, updater, scheduler, hooks, validate, best, settings, path)
        if path is not None and path.exists():
            run.resume()
        with progress_bar("training", state.total_steps, progress) as bar:
            bar.advance(state.step)
            run.train(bar)
    return state.history


def planned_steps(
    batches: Iterable[Any], epochs: int, steps_per_epoch: int | None = None, accumulate: int = 1
) -> int:
    return epochs * (steps_per_epoch or _steps_in(batches, accumulate) or USUAL_EPOCH)


def _steps_in(batches: Iterable[Any], accumulate: int) -> int | None:
    length = length_of(batches)
    return length and -(-length // accumulate)


@contextlib.contextmanager
def _scheduled(optimizer: torch.optim.Optimizer) -> Iterator[WarmupDecay]:
    """A schedule that leaves no trace on the optimizer's rates."""
    keys = "lr", "initial_lr"
    rates = [{k: copy.copy(g[k]) for k in keys if k in g} for g in optimizer.param_groups]
    # Ours comes with its warm-up begun, and has its peaks under "initial_lr".
    for group in () if isinstance(optimizer, MaskOptimizer) else optimizer.param_groups:
        group.pop("initial_lr", None)
    optimizer.zero_grad()
    try:
        yield WarmupDecay(optimizer, None)
    finally:
        optimizer.zero_grad()
        for group, before in zip(optimizer.param_groups, rates, strict=False):
            group.pop("initial_lr", None)
            group.update(before)
