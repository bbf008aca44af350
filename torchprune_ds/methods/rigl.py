"""RigL (Evci et al., ICML 2020)."""

from typing import Any

from torch import nn

from ..masking.starts import generator_for
from ..model.selectors import Selector
from ..optim.schedules import cosine_decay
from ..patterns.amounts import Amount, check_positive
from ..patterns.selection import top_k_mask
from ..training.batches import LossFn
from ..training.loop import fit
from ..training.state import Hook, State
from .counts import check_fraction, layer_budgets, sizes_of, total_kept
from .shared import Batches, Found, Rewirable, among, take_hooks, working_copy


class _Rig(Hook):
    def __init__(self, layers: list[Rewirable], interval: int, drop: float, end: float) -> None:
        self.layers, self.interval, self.drop, self.end = layers, interval, drop, end
        self.due = False

    def before_step(self, state: State) -> None:
        self.due = (state.step + 1) % self.interval == 0 and state.known_progress < self.end
        for layer in self.layers:
            layer.observing = self.due

    def after_backward(self, state: State) -> None:
        if not self.due:
            return
        state.skip_update = True
        fraction = self.drop * cosine_decay(state.known_progress / self.end)
        for layer in self.layers:
            count = int(layer.mask.sum())
            sizes = among(layer.mask, layer.site.weight.detach().abs())
            survivors = top_k_mask(sizes, count - int(fraction * count))
            layer.rewire(survivors, layer.dense_gradient.abs(), state.optimizers)
            layer.dense_gradient.zero_()


def rigl(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    epochs: int,
    include: Selector = None,
    exclude: Selector = None,
    interval: int = 100,
    drop: float = 0.3,
    end: float = 0.75,
    seed: int | None = None,
    **fit_options: Any,
) -> Found:
    """Train sparse. Every `interval`-th step swaps the smallest weights for the largest gradients.

    The swapped fraction falls along a cosine from `drop` to zero at the fraction `end` of training.
    A layer's density is proportional to ``sum(shape) / prod(shape)``.
    """
    check_positive(interval=interval)
    check_fraction(drop=drop, end=end)
    twin, targets = working_copy(model, include, exclude)
    shares = {target.name: max(sum(target.site.weight.shape), 1) for target in targets}
    budgets = layer_budgets(sizes_of(targets), shares, total_kept(targets, amount))
    generator = generator_for(seed)
    layers = [Rewirable(target, budgets[target.name], generator) for target in targets]
    hooks = take_hooks(_Rig(layers, interval, drop, end), fit_options)
    fit(twin, batches, epochs=epochs, loss_fn=loss_fn, hooks=hooks, **fit_options)
    return Found(twin, model)
