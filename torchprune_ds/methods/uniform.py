"""Random pruning."""

from torch import nn

from ..masking.starts import generator_for
from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..patterns.selection import global_top_k_masks, top_k_mask
from ..training.batches import LossFn
from .counts import even_budgets, total_kept
from .shared import Batches, Masks, noise_like, working_copy


def random(
    model: nn.Module,
    batches: Batches | None = None,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    include: Selector = None,
    exclude: Selector = None,
    per_layer: bool = False,
    seed: int | None = None,
) -> Masks:
    """A uniform choice among all entries, or with `per_layer` at one density in every tensor.

    `batches` and `loss_fn` are not used.
    """
    _, targets = working_copy(model, include, exclude)
    generator = generator_for(seed)
    noise = {target.name: noise_like(target.site.weight, generator) for target in targets}
    if per_layer:
        return {
            name: top_k_mask(noise[name], k) for name, k in even_budgets(targets, amount).items()
        }
    return global_top_k_masks(noise, total_kept(targets, amount))
