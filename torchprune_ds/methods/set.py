"""Sparse evolutionary training (Mocanu et al., Nature Communications 2018)."""

from typing import Any

import torch
from torch import nn

from ..masking.starts import generator_for
from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..patterns.selection import top_k_mask
from ..training.batches import LossFn
from ..training.loop import fit
from ..training.state import Hook, State
from .counts import check_fraction, layer_budgets, sizes_of, total_kept
from .shared import Batches, Found, Rewirable, among, noise_like, take_hooks, working_copy


class _Evolve(Hook):
    def __init__(
        self, layers: list[Rewirable], drop: float, generator: torch.Generator | None
    ) -> None:
        self.layers, self.drop, self.generator = layers, drop, generator

    def after_epoch(self, state: State) -> None:
        if state.epoch == state.epochs:
            return
        for layer in self.layers:
            weight, mask = layer.site.weight.detach(), layer.mask
            survivors = torch.zeros_like(mask)
            for side in (mask & (weight >= 0), mask & (weight < 0)):
                count = int(side.sum())
                survivors |= top_k_mask(among(side, weight.abs()), count - round(self.drop * count))
            # Grow where nothing was, and take a dropped entry back only for lack of room.
            layer.rewire(survivors, noise_like(weight, self.generator) + ~mask, state.optimizers)


def set_(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    epochs: int,
    include: Selector = None,
    exclude: Selector = None,
    drop: float = 0.3,
    seed: int | None = None,
    **fit_options: Any,
) -> Found:
    """Train sparse. Between epochs drop the weights nearest zero, and grow as many at random.

    The fraction `drop` goes from the positive and the negative weights separately. A layer's
    density is proportional to ``(n_in + n_out) / (n_in · n_out)``.
    """
    check_fraction(drop=drop)
    twin, targets = working_copy(model, include, exclude)
    shapes = {target.name: target.site.weight.shape for target in targets}
    shares = {name: max(sum(shape[:2]), 1) * shape[2:].numel() for name, shape in shapes.items()}
    budgets = layer_budgets(sizes_of(targets), shares, total_kept(targets, amount))
    generator = generator_for(seed)
    layers = [Rewirable(target, budgets[target.name], generator) for target in targets]
    hooks = take_hooks(_Evolve(layers, drop, generator), fit_options)
    fit(twin, batches, epochs=epochs, loss_fn=loss_fn, hooks=hooks, **fit_options)
    return Found(twin, model)
