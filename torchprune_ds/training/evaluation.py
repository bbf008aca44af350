"""Loss and accuracy over many batches."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import unwrap
from ..model.parametrized import masking_once
from ..sharding import Ranks, reshard
from .batches import LossFn, Objective, Outcome


class Metrics(NamedTuple):
    loss: float
    # None unless the task is classification.
    accuracy: float | None

    def __str__(self) -> str:
        return f"loss {self.loss:.4f}" + ("" if self.accuracy is None else f", {self.accuracy:.2%}")


class Tally:
    """Adds up outcomes on the device, and waits for it only when asked for the result."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.loss: Tensor | None = None
        self.size = 0
        self.correct: Tensor | int = 0
        self.labelled: Tensor | int = 0

    def add(self, outcome: Outcome) -> None:
        loss = outcome.loss.detach()
        if self.loss is None:
            # In float32, a long epoch's last batches would be rounded away. MPS has nothing wider.
            self.loss = loss.new_zeros((), dtype=torch.float32 if loss.is_mps else torch.float64)
        self.loss.add_(loss, alpha=outcome.size)
        self.size += outcome.size
        if outcome.grades is not None:
            self.correct += outcome.grades[0]
            self.labelled += outcome.grades[1]

    def state(self) -> list[Any]:
        return [self.loss, self.size, int(self.correct), int(self.labelled)]

    def restore(self, state: list[Any]) -> None:
        loss, self.size, self.correct, self.labelled = state
        self.loss = None if loss is None else loss.to(self.ranks.device)

    def result(self) -> Metrics:
        if self.loss is None:
            raise ValueError("there are no batches to evaluate")
        sums = [float(value) for value in (self.loss, self.size, self.correct, self.labelled)]
        loss, size, correct, labelled = self.ranks.sum(sums)
        return Metrics(loss / size, correct / labelled if labelled else None)


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """A model that is training already keeps the parts that its user has put in eval mode."""
    modes = {module: module.training for module in model.modules()}
    if not (training and unwrap(model).training):
        model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def evaluate(model: nn.Module, batches: Iterable[Any], loss_fn: LossFn | None = None) -> Metrics:
    """The mean loss and accuracy of `model` in eval mode, over every rank if it is distributed.

    Batches and `loss_fn` are as for :func:`fit`, but the default loss has no label smoothing.
    """
    ranks = Ranks(model)
    objective, tally = Objective(model, loss_fn), Tally(ranks)
    # Masking once serves every batch, unless the weights are sharded to save that very memory.
    with (
        in_mode(model, training=False),
        torch.no_grad(),
        contextlib.nullcontext() if ranks.sharded else masking_once(),
    ):
        for batch in batches:
            tally.add(objective(batch))
    reshard(model)
    return tally.result()
