"""Edge-popup (Ramanujan et al., CVPR 2020)."""

from typing import Any

from torch import nn

from .. import scoring
from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..training.batches import LossFn
from ..training.loop import fit
from .counts import even_budgets, sizes_of
from .shared import Batches, Found, working_copy


def edge_popup(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    epochs: int,
    include: Selector = None,
    exclude: Selector = None,
    seed: int | None = None,
    **fit_options: Any,
) -> Found:
    """Train scores on frozen weights, with the same density in every tensor."""
    twin, targets = working_copy(model, include, exclude)
    sizes = sizes_of(targets)
    amounts = {name: sizes[name] - kept for name, kept in even_budgets(targets, amount).items()}
    scoring.edge_popup(twin, amounts, include=include, exclude=exclude, seed=seed)
    fit(twin, batches, epochs=epochs, loss_fn=loss_fn, **fit_options)
    return Found(twin, model)
