"""What Wanda and SparseGPT share: each block is pruned on the outputs of the pruned ones before."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..compression.blocks import Walk
from ..compression.inputs import gram_matrices
from ..compression.layer import Layer
from ..kernels.bits import pack_bits
from ..model.patterned import PatternName
from ..model.prunable import entries_in, targets_to_prune, units_to_keep
from ..model.replicas import Changes, Replica
from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..sharding import Ranks
from ..training.calls import call_for
from .shared import Batches

# From a layer and the count to keep, to its mask and any new values.
Rule = Callable[[Layer, int], tuple[Tensor, Tensor | None]]


@torch.no_grad()
def prune_in_turn(
    rule: Rule,
    model: nn.Module,
    batches: Batches,
    amount: Amount | None,
    pattern: PatternName,
    include: Selector,
    exclude: Selector,
    diagonal: bool,
) -> Changes:
    if not isinstance(pattern, str | None):
        raise ValueError(f'this method has no blocks; pattern must be None or "N:M", got {pattern}')
    targets, _ = targets_to_prune(model, include, exclude)
    keep = units_to_keep(targets, 0.5 if amount is None and pattern is None else amount, pattern)
    calls = [call_for(model, batch) for batch in batches]
    if not calls:
        raise ValueError("batches is empty")
    walk, done = Walk(model, targets, calls[0], None), 0
    total = entries_in(targets)
    for block, reached in walk(calls):
        dense = Replica(block.module)
        twins, ranks = list(map(dense.target, block.targets)), Ranks(dense.module)
        grams = gram_matrices(dense.module, twins, reached, ranks, diagonal, stop_early=False)
        for target, gram in zip(block.targets, grams, strict=True):
            layer = Layer(target, gram, pattern)
            # Rounding the running total keeps the sum exact.
            before, done = done, done + layer.weight.numel()
            share = (keep or 0) * done // total - (keep or 0) * before // total
            mask, values = rule(layer, layer.pattern.fixed_count(layer.weight.shape) or share)
            walk.changes.masks.append((target, pack_bits(layer.as_stored(mask))))
            if values is not None:
                if target.site.beneath:
                    raise ValueError(f"{target.name} has a parametrization; exclude it")
                walk.changes.values[target.site.weight] = layer.as_stored(values).to(layer.stored)
    return walk.changes
