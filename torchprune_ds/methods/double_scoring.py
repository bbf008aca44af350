"""Double scoring (Christopherson et al., arXiv 2607.20555)."""

from typing import Any

from torch import nn

from .. import scoring
from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..training.batches import LossFn
from ..training.loop import fit
from .shared import Batches, Found, working_copy


def double_score(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount | None = None,
    *,
    epochs: int,
    include: Selector = None,
    exclude: Selector = None,
    seed: int | None = None,
    **fit_options: Any,
) -> Found:
    """Train scores on frozen weights. Without an `amount`, each tensor finds its own density."""
    twin, _ = working_copy(model, include, exclude)
    scoring.double_score(twin, include=include, exclude=exclude, amount=amount, seed=seed)
    fit(twin, batches, epochs=epochs, loss_fn=loss_fn, **fit_options)
    return Found(twin, model)
