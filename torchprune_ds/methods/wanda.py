"""Wanda (Sun, Liu, Bair and Kolter, ICLR 2024)."""

import torch
from torch import Tensor, nn

from ..compression.layer import Layer
from ..kernels.bits import unpack_bits
from ..model.patterned import PatternName
from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..patterns.selection import top_k_mask
from ..training.batches import LossFn
from .calibrated import prune_in_turn
from .shared import Batches, Masks


def wanda(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount | None = None,
    *,
    include: Selector = None,
    exclude: Selector = None,
    pattern: PatternName = None,
) -> Masks:
    """In each output, or each N:M group, keep the largest ``|W|`` times the norm of its input.

    It takes the tensors and batches that :func:`torchprune_ds.compress` does, and uses no loss.
    `amount` defaults to 0.5.
    """
    changes = prune_in_turn(_rule, model, batches, amount, pattern, include, exclude, diagonal=True)
    return {t.name: unpack_bits(bits, t.site.weight.shape) for t, bits in changes.masks}


def _rule(layer: Layer, keep: int) -> tuple[Tensor, None]:
    importance = layer.contests(layer.importance().abs_())
    order = importance.argsort(dim=2, descending=True, stable=True)
    places = torch.arange(order.shape[2], device=order.device).view(-1, 1).expand_as(order)
    ranks = torch.empty_like(order).scatter_(2, order, places)
    # Where the count does not divide evenly, the first outputs keep one more.
    return top_k_mask(ranks.neg_().float(), keep).view_as(layer.weight), None
