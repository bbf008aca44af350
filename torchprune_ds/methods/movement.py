"""Movement pruning (Sanh, Wolf and Rush, NeurIPS 2020)."""

from typing import Any

import torch
from torch import Tensor, nn

from ..masking.base import Masking
from ..masking.straight_through import straight_through
from ..model.attach import attach
from ..model.selectors import Selector
from ..optim.optimizer import WEIGHT_LR
from ..patterns.amounts import Amount
from ..patterns.entries import SIGNED_ENTRIES
from ..patterns.selection import selected
from ..training.batches import LossFn
from ..training.loop import fit
from ..training.state import Hook, State
from .counts import cubic_density, even_budgets
from .shared import Batches, Found, take_hooks, working_copy


class _Moving(Masking):
    def __init__(self, weight: Tensor, final: int) -> None:
        super().__init__(weight.shape, train_weights=True)
        self.scores = nn.Parameter(torch.zeros_like(weight, dtype=torch.float32))
        self.keep, self.final = weight.numel(), final

    @property
    def mask(self) -> Tensor:
        return selected(self.scores, None, self.keep, signed=True)

    def masked(self, weight: Tensor) -> Tensor:
        return straight_through(weight, self.scores, None, self.keep, SIGNED_ENTRIES)


class _Tighten(Hook):
    def __init__(self, layers: list[_Moving], warmup: float) -> None:
        self.layers, self.warmup = layers, warmup

    def after_step(self, state: State) -> None:
        for layer in self.layers:
            size = layer.shape.numel()
            density = cubic_density(state.known_progress, layer.final / max(size, 1), self.warmup)
            layer.keep = round(size * density)


def movement(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    epochs: int,
    include: Selector = None,
    exclude: Selector = None,
    warmup: float = 0.1,
    lr: float = 1e-2,
    weight_lr: float = WEIGHT_LR,
    **fit_options: Any,
) -> Found:
    """Train weights and signed scores together, and keep each layer's top scores.

    Density is 1 for the fraction `warmup` of training, then falls along a cubic, and rests at its
    final value for the last ``2 · warmup``. Adam trains the scores at `lr`.
    """
    if not 0 <= warmup < 1 / 3:
        raise ValueError(f"warmup must lie in [0, 1/3), got {warmup}")
    twin, targets = working_copy(model, include, exclude)
    budgets = even_budgets(targets, amount)
    groups: list[dict[str, Any]] = [{"params": list(twin.parameters()), "lr": weight_lr}]
    layers = [_Moving(target.site.weight, budgets[target.name]) for target in targets]
    for target, layer in zip(targets, layers, strict=True):
        attach(target.sites, layer)
    groups.append({"params": [layer.scores for layer in layers], "lr": lr})
    hooks = take_hooks(_Tighten(layers, warmup), fit_options)
    optimizer = torch.optim.Adam(groups, fused=True)
    fit(
        twin,
        batches,
        epochs=epochs,
        loss_fn=loss_fn,
        optimizer=optimizer,
        hooks=hooks,
        **fit_options,
    )
    return Found(twin, model)
