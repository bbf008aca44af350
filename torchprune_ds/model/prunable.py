"""Which tensors of a trained model are pruned, and which may train beside them."""

from collections.abc import Iterable

from torch import nn

from ..patterns.amounts import Amount, kept_units
from ..patterns.selection import check_finite
from .axes import Embedding, is_bias
from .patterned import PatternName, pattern_of
from .selectors import Selector, check_maskable, choose, matched_by
from .targets import Stack, Target, lineage, plain_modules


def is_language_model(model: nn.Module) -> bool:
    return any(isinstance(module, Embedding) for module in model.modules())


def targets_to_prune(
    model: nn.Module, include: Selector, exclude: Selector
) -> tuple[list[Target], list[Target]]:
    """The matrices, or in a language model those of the blocks; and all other parameters."""
    chosen, _, rest = choose(model, include, exclude, with_biases=False)
    for target in chosen + rest:
        if target.site.masking is not None or target.mask is not None:
            raise ValueError(
                f"{target.name} is already masked; call torchprune_ds.remove(model) first, which "
                "keeps its zeros"
            )
        if any(tensor.is_meta for tensor in target.site.originals.values()):
            raise ValueError(f"{target.name} is on the meta device; load the model's weights first")
    modules = plain_modules(model)
    pruned = [target for target in chosen if target.site.weight.numel()]
    if include is None and is_language_model(model):
        stacked = [t for t in pruned if any(isinstance(m, Stack) for m in lineage(modules, t))]
        pruned = stacked or pruned
    for target in pruned:
        check_finite(target.name, target.site.weight)
    names = {target.name for target in pruned}
    return pruned, [target for target in chosen + rest if target.name not in names]


def vectors_among(model: nn.Module, targets: list[Target], exclude: Selector) -> list[Target]:
    """The biases and the norms' scales, which cost little to train and to store."""
    excluded = matched_by(exclude, "exclude", model)
    vectors = [
        target
        for target in targets
        if is_bias(target.site)
        and target.site.weight.is_floating_point()
        and target.name not in excluded
    ]
    for target in vectors:
        check_maskable(target.name, target.site)
    return vectors


def units_to_keep(targets: list[Target], amount: Amount | None, name: PatternName) -> int | None:
    pattern, *_ = [pattern_of(target, name) for target in targets]
    if pattern.fixed_count(targets[0].site.weight.shape) is not None:
        if amount is not None:
            raise ValueError(f"the pattern {pattern} decides what is kept, so it takes no amount")
        return None
    if amount is None:
        raise ValueError('say how much to remove: an amount such as 0.5, or pattern="2:4"')
    return kept_units(amount, entries_in(targets) // pattern.unit_size, pattern.unit_size)


def entries_in(targets: Iterable[Target]) -> int:
    return sum(target.site.weight.numel() for target in targets)
