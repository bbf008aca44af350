"""Masking many tensors at once. Every check and allocation precedes the first change."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.utils import prune

from ._compat import unwrap
from .channels.gating import Gating, Unsaved, check_channel_options
from .interop.prune import DoubleScorePruning, refuse_second_mask
from .masking import starts
from .masking.base import FixedMask
from .masking.channels import ChannelScores
from .masking.learned import build_masks
from .model.attach import BudgetHook, attach, keep_as_it_is, let_train
from .model.patterned import PatternName, pattern_of
from .model.pretrained import keep_save_pretrained_right
from .model.prunable import targets_to_prune
from .model.selectors import (
    Selector,
    check_maskable,
    checked_masks,
    choose,
    lookup,
    matched_by,
    stored_targets,
    targets_at,
)
from .model.targets import Model, Site, Target, targets_of
from .patterns.amounts import Amount, kept_units
from .patterns.channels import CostName
from .training.calls import call_for

Starts = Literal["random", "dense"] | Mapping[str, Tensor]


def double_score(
    model: Model,
    *,
    include: Selector = None,
    exclude: Selector = None,
    keep_trainable: Selector = None,
    start: Starts = "random",
    amount: Amount | None = None,
    pattern: PatternName = None,
    seed: int | None = None,
    train_weights: bool = False,
    example: Any = None,
    cost: CostName = "parameters",
    multiple: int = 1,
    uniform: bool = False,
) -> Model:
    """Freeze `model` and give its weights learnable masks, in place.

    A selector is a name glob, a module type, a ``predicate(name, module)`` or a list of these.

    Args:
        model: any module. If torch has pruned it or it carries a ticket, those masks are the start.
        include: what to mask. By default, the weights and biases of linear, convolution, attention
            and recurrent layers.
        exclude: what to leave unmasked and frozen.
        keep_trainable: what to leave unmasked and trainable, such as a new head.
        start: ``"random"``; ``"dense"`` for trained weights, which leaves the outputs unchanged;
            or masks by name, with the other tensors starting dense.
        amount: remove exactly this fraction (float) or count (int) of all the selected entries, at
            every step. This is edge-popup with one global ranking.
        pattern: what is kept or removed together. ``"2:4"``, or any ``"N:M"``, keeps N of every M
            consecutive inputs and takes no amount. A pair such as ``(16, 16)`` makes blocks of so
            many outputs by inputs. Biases then stay unmasked. ``"channels"`` removes whole
            channels, neurons and heads, for :func:`shrink`.
        seed: for the scores. By default they come from torch's global generator.
        train_weights: freeze nothing, and train the weights along with the scores.
        example: with ``"channels"``, a batch on which to trace the model.
        cost, multiple, uniform: with ``"channels"``, as for :func:`compress`.

    Returns:
        `model`.

    Example:
        >>> model = double_score(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
        >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad][:2]
        ['0.parametrizations.weight.0.scores', '0.parametrizations.bias.0.scores']
    """
    if check_channel_options(pattern, cost, multiple, uniform):
        if example is None or isinstance(start, Mapping):
            raise ValueError(
                'pattern="channels" needs a batch as example=, and takes no given start'
            )
        plain, (selected, _) = unwrap(model), targets_to_prune(model, include, exclude)
        names, call = matched_by(keep_trainable, "keep_trainable", model), call_for(plain, example)
        gating = Gating.of(plain, call, selected, exclude, multiple, uniform)
        allowance = None if amount is None else gating.channels.budget_for(amount, cost)
        scores = ChannelScores(gating.channels, gating.magnitudes(), allowance, cost, start, seed)
        gated = [target for target, _ in gating.gates]
        gating.attach(gated, scores, [train_weights or target.name in names for target in gated])
        Site(plain, "").note(example=Unsaved.of(call))
        trainable = [target for target in targets_of(model) if target.name in names]
        settle_the_rest(model, trainable, targets_of(model), train_weights)
        return model
    chosen, trainable, rest = choose(model, include, exclude, keep_trainable, pattern is None)
    patterns = [pattern_of(target, pattern) for target in chosen]
    weights, each = [target.site.weight for target in chosen], _starts_of(chosen, start)
    methods = build_masks(
        DoubleScorePruning, weights, each, amount, seed, None, train_weights, patterns
    )
    for target, method in zip(chosen, methods, strict=True):
        method.attach(target, from_model=True)
    if methods[0].budget is not None:
        BudgetHook(methods[0].budget, model)
    settle_the_rest(model, trainable, rest, train_weights)
    return model


def edge_popup(
    model: Model,
    amount: Amount | Mapping[str, Amount] | None = None,
    *,
    include: Selector = None,
    exclude: Selector = None,
    keep_trainable: Selector = None,
    start: Starts = "random",
    pattern: PatternName = None,
    seed: int | None = None,
    train_weights: bool = False,
) -> Model:
    """Like :func:`double_score`, but each tensor keeps a fixed number of its largest scores.

    See Ramanujan et al., *What's Hidden in a Randomly Weighted Neural Network?*, CVPR 2020.
    `amount` is what each tensor loses: one for all, or a dict that names every selected tensor.
    It defaults to 0.5, except under an N:M pattern, which takes none.
    """
    chosen, trainable, rest = choose(model, include, exclude, keep_trainable, pattern is None)
    patterns = [pattern_of(target, pattern) for target in chosen]
    if amount is None and patterns[0].fixed_count(chosen[0].site.weight.shape) is None:
        amount = 0.5
    amounts: dict[str, Amount | None]
    if isinstance(amount, Mapping):
        amounts = {t.name: amount[name] for name, t in lookup(chosen, amount, "amount").items()}
    else:
        amounts = {target.name: amount for target in chosen}
    for target, unit in zip(chosen, (each.unit_size for each in patterns), strict=True):
        if target.name not in amounts:
            raise ValueError(f"amount has no entry for {target.name}; add one, or exclude it")
        if amount is not None:
            units = target.site.weight.numel() // unit
            kept_units(amounts[target.name], units, unit, f" in {target.name}")  # type: ignore[arg-type]
    options: dict[str, Any] = {"train_weights": train_weights, "seed": starts.generator_for(seed)}
    methods = [
        DoubleScorePruning(t.site.weight, amount=amounts[t.name], start=own, pattern=fit, **options)
        for t, own, fit in zip(chosen, _starts_of(chosen, start), patterns, strict=True)
    ]
    for target, method in zip(chosen, methods, strict=True):
        method.attach(target, from_model=True)
    settle_the_rest(model, trainable, rest, train_weights)
    return model


def global_unstructured(
    parameters: Iterable[tuple[nn.Module, str]],
    pruning_method: type[prune.BasePruningMethod] = DoubleScorePruning,
    importance_scores: Mapping[tuple[nn.Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """``prune.global_unstructured`` with masks that go on learning.

    Without ``amount`` each tensor finds its own density. With it, exactly that many entries are
    pruned at every step, and the split between the tensors is learned. It starts from the mask
    that torch's ``L1Unstructured`` would give, but no tensor below a tenth of the overall density.
    Only the listed tensors are frozen.

    Args:
        parameters: ``(module, name)`` pairs.
        pruning_method: any other than :class:`DoubleScorePruning` is passed on to torch.
        importance_scores: by ``(module, name)``. Their magnitudes set the starting order. As in
            torch, a tensor that is left out is ranked by its weights.
        **kwargs: ``amount``, ``seed`` and ``train_weights`` as in :func:`double_score`, and
            ``start``, which here defaults to ``"dense"``.
    """
    pairs = list(parameters)
    if not (isinstance(pruning_method, type) and issubclass(pruning_method, DoubleScorePruning)):
        prune.global_unstructured(pairs, pruning_method, importance_scores, **kwargs)
        return
    options: dict[str, Any] = {
        "amount": None,
        "start": "dense",
        "seed": None,
        "train_weights": False,
    }
    if unknown := sorted(kwargs.keys() - options.keys()):
        raise TypeError(f"unexpected argument {unknown[0]!r}; the options are {', '.join(options)}")
    targets = targets_at(pairs)
    importance = None
    if importance_scores:
        if not set(importance_scores) <= {(module, name) for module, name in pairs}:
            raise ValueError("importance_scores has a key that is not among the parameters")
        given = {Site(*pair): scores for pair, scores in importance_scores.items()}
        importance = [
            next((given[s] for s in t.sites if s in given), t.site.weight) for t in targets
        ]
    options |= kwargs
    weights, each = [t.site.weight for t in targets], _starts_of(targets, options.pop("start"))
    methods = build_masks(pruning_method, weights, each, importance=importance, **options)
    is_dense = all(isinstance(start, str) and start == "dense" for start in each)
    budget = methods[0].budget
    if budget is not None and is_dense and importance is None and not weights[0].is_meta:
        for method, scores in zip(
            methods, starts.scores_by_magnitude(weights, budget.keep), strict=True
        ):
            method.scores.data.copy_(scores)
        budget.renew()
    for target, method in zip(targets, methods, strict=True):
        method.attach(target, from_model=False)


def apply_masks(model: Model, masks: Mapping[str, Tensor], *, train_weights: bool = False) -> Model:
    """Put fixed masks on `model`, in place. They replace any that those tensors have.

    Args:
        model: any module.
        masks: by parameter name, as :func:`masks` and the comparison methods return them.
        train_weights: let the surviving weights train. Otherwise every parameter is frozen.
    """
    targets = stored_targets(model)
    checked = checked_masks(targets, masks, "masks")
    chosen = [target for target in targets if target.name in checked]
    for target in chosen:
        check_maskable(target.name, target.site)
    for target in chosen:
        attach(target.sites, FixedMask.of(checked[target.name], train_weights))
    rest = [target for target in targets if target.name not in checked]
    settle_the_rest(model, [], rest, train_weights)
    return model


def _starts_of(targets: list[Target], start: Starts) -> list[starts.Start]:
    """Each tensor's start. A mask that it already has counts as given."""
    for target in targets:
        refuse_second_mask(target)
    if not isinstance(start, str) and not isinstance(start, Mapping):
        raise TypeError(f'start must be "random", "dense" or a dict, got {type(start).__name__}')
    given = checked_masks(targets, start, "start") if isinstance(start, Mapping) else {}
    masks = [given.get(t.name, t.mask) for t in targets]
    if isinstance(start, Mapping) or (start == "random" and any(m is not None for m in masks)):
        start = "dense"
    return [start if mask is None else mask for mask in masks]


def settle_the_rest(
    model: nn.Module, trainable: list[Target], rest: list[Target], train_weights: bool
) -> None:
    """Let `trainable` train, and freeze the `rest` of the unmasked unless `train_weights`."""
    for site in (target.site for target in rest if target.site.masking is None):
        (let_train if train_weights else keep_as_it_is)(site)
    for target in trainable:
        for original in target.site.originals.values():
            original.requires_grad_(original.is_floating_point())
        let_train(target.site)
    keep_save_pretrained_right(model)
