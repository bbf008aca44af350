"""Iterative magnitude pruning with rewinding (Frankle and Carbin, ICLR 2019)."""

import copy
from typing import Any

import torch
from torch import nn

from ..model.export import plain_state
from ..model.selectors import Selector
from ..model.targets import targets_of
from ..patterns.amounts import Amount
from ..scoring import apply_masks
from ..training.batches import LossFn
from ..training.loop import fit
from ..training.state import Hook, State
from .counts import sizes_of, total_kept
from .shared import Batches, Found, take_hooks, top_survivors, working_copy


class _Snapshot(Hook):
    """Writes the state at one step into the model that every later round starts from."""

    def __init__(self, start: nn.Module, step: int) -> None:
        self.start, self.step, self.taken = start, step, step == 0

    def after_step(self, state: State) -> None:
        if not self.taken and state.step == self.step:
            self.start.load_state_dict(plain_state(state.model))
            self.taken = True


def imp(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    epochs: int,
    include: Selector = None,
    exclude: Selector = None,
    rate: float = 0.2,
    rewind_step: int = 0,
    **fit_options: Any,
) -> Found:
    """Train, remove the fraction `rate` of the remaining weights by global magnitude, and rewind.

    Rounds of `epochs` repeat until `amount` is reached exactly, and a last one trains the result.
    Each starts from the whole state after `rewind_step` steps, with a fresh optimizer.
    """
    if not 0 < rate <= 1:
        raise ValueError(
            f"rate is the fraction removed each round and must lie in (0, 1], got {rate}"
        )
    start, targets = working_copy(model, include, exclude)
    keep, remaining = total_kept(targets, amount), sum(sizes_of(targets).values())
    masks = {t.name: torch.ones_like(t.site.weight, dtype=torch.bool) for t in targets}
    snapshot = _Snapshot(start, rewind_step)
    hooks = take_hooks(snapshot, fit_options)
    while True:
        trained = apply_masks(copy.deepcopy(start), masks, train_weights=True)
        fit(trained, batches, epochs=epochs, loss_fn=loss_fn, hooks=hooks, **fit_options)
        if not snapshot.taken:
            raise ValueError(f"rewind_step={rewind_step} is not a step of the first round")
        if remaining == keep:
            return Found(trained, start)
        remaining = max(keep, remaining - max(round(rate * remaining), 1))
        sizes = {t.name: t.site.weight.abs() for t in targets_of(trained) if t.name in masks}
        masks = top_survivors(sizes, masks, remaining)
