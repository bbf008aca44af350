"""SNIP (Lee, Ajanthan and Torr, ICLR 2019)."""

import torch
from torch import nn

from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..patterns.selection import global_top_k_masks
from ..training.batches import LossFn, Objective
from .counts import total_kept
from .shared import Batches, Masks, attach_probes, mean_gradients, sample, working_copy


@torch.enable_grad()
def snip(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    include: Selector = None,
    exclude: Selector = None,
    examples: int = 100,
) -> Masks:
    """Keep the global top of ``|W · g|``, with g the gradient on the first `examples` examples.

    Whole batches are used, in training mode.
    """
    twin, targets = working_copy(model, include, exclude)
    keep = total_kept(targets, amount)
    probes = attach_probes(twin.train(), targets)
    objective = Objective(twin, loss_fn)
    gradient = mean_gradients(
        lambda b: objective(b).loss, sample(batches, objective, examples), probes
    )
    scores = {name: (probe.weight * gradient[name]).abs() for name, probe in probes.items()}
    return global_top_k_masks(scores, keep)
