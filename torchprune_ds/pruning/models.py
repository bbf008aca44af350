"""Masking many tensors at once. Every check and allocation precedes the first change."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from ..schedules import Amount, kept_count
from ..selection import check_same_shape
from . import starts
from .attach import attach, freeze, let_train
from .base import ALREADY_MASKED, FixedMask
from .budget import Budget
from .export import keep_save_pretrained_right
from .method import DoubleScorePruning
from .selectors import Selector, check_maskable, checked_masks, choose, lookup, targets_at
from .targets import Model, Site, Target, targets_of

Starts = Literal["random", "dense"] | Mapping[str, Tensor]

# Lets `apply` on the second owner of a tied weight find the first owner's method.
_method_by_weight_id: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def double_score(
    model: Model,
    *,
    include: Selector = None,
    exclude: Selector = None,
    keep_trainable: Selector = None,
    start: Starts = "random",
    amount: Amount | None = None,
    seed: int | None = None,
    train_weights: bool = False,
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
        seed: for the scores. By default they come from torch's global generator.
        train_weights: freeze nothing, and train the weights along with the scores.

    Returns:
        `model`.

    Example:
        >>> model = double_score(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
        >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad][:2]
        ['0.parametrizations.weight.0.scores', '0.parametrizations.bias.0.scores']
    """
    chosen, trainable, rest = choose(model, include, exclude, keep_trainable)
    _mask_together(chosen, start, amount=amount, seed=seed, train_weights=train_weights)
    _settle_the_rest(model, trainable, rest, train_weights)
    return model


def edge_popup(
    model: Model,
    amount: Amount | Mapping[str, Amount] = 0.5,
    *,
    include: Selector = None,
    exclude: Selector = None,
    keep_trainable: Selector = None,
    start: Starts = "random",
    seed: int | None = None,
    train_weights: bool = False,
) -> Model:
    """Like :func:`double_score`, but each tensor keeps a fixed number of its largest scores.

    See Ramanujan et al., *What's Hidden in a Randomly Weighted Neural Network?*, CVPR 2020.
    `amount` is what each tensor loses: one for all, or a dict that names every selected tensor.
    """
    chosen, trainable, rest = choose(model, include, exclude, keep_trainable)
    if isinstance(amount, Mapping):
        amounts = {t.name: amount[name] for name, t in lookup(chosen, amount, "amount").items()}
    else:
        amounts = {target.name: amount for target in chosen}
    for target in chosen:
        if target.name not in amounts:
            raise ValueError(f"amount has no entry for {target.name}; add one, or exclude it")
        kept_count(amounts[target.name], target.site.weight.numel(), f" in {target.name}")
    options: Any = {"train_weights": train_weights, "seed": starts.generator_for(seed)}
    methods = [
        DoubleScorePruning(target.site.weight, amount=amounts[target.name], start=own, **options)
        for target, own in zip(chosen, _starts_of(chosen, start), strict=True)
    ]
    _attach_all(chosen, methods)
    _settle_the_rest(model, trainable, rest, train_weights)
    return model


def global_unstructured(
    parameters: Iterable[tuple[nn.Module, str]],
    pruning_method: type[prune.BasePruningMethod] = DoubleScorePruning,
    importance_scores: Mapping[tuple[nn.Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """``prune.global_unstructured`` with masks that go on learning.

    Without ``amount`` each tensor finds its own density. With it, exactly that many entries are
    pruned at every step, and the split between the tensors is learned. Only the listed tensors
    are frozen.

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
    options = {"amount": None, "start": "dense", "seed": None, "train_weights": False}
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
    settings: Any = options | kwargs
    _mask_together(targets, **settings, importance=importance, kind=pruning_method)


def apply_masks(model: Model, masks: Mapping[str, Tensor], *, train_weights: bool = False) -> Model:
    """Put fixed masks on `model`, in place. They replace any that those tensors have.

    Args:
        model: any module.
        masks: by parameter name, as :func:`masks` and the comparison methods return them.
        train_weights: let the surviving weights train. Otherwise every parameter is frozen.
    """
    targets = targets_of(model)
    checked = checked_masks(targets, masks, "masks")
    chosen = [target for target in targets if target.name in checked]
    for target in chosen:
        check_maskable(target.name, target.site)
    for target in chosen:
        attach(target.sites, FixedMask.of(checked[target.name], train_weights))
    rest = [target for target in targets if target.name not in checked]
    _settle_the_rest(model, [], rest, train_weights)
    return model


def mask_one(
    kind: type[DoubleScorePruning],
    module: nn.Module,
    name: str,
    importance: Tensor | None,
    options: dict[str, Any],
) -> DoubleScorePruning:
    (target,) = targets_at([(module, name)])
    _refuse_second_mask(target)
    weight = target.site.weight
    method: Any = _method_by_weight_id.get(id(weight))
    owners = [] if method is None else [Site(m.module, m.name) for m in method.markers]
    if any(owner.masking is method and owner.weight is weight for owner in owners):
        if options or importance is not None:
            raise ValueError(f"{target.name} is tied to a masked tensor, and takes no options")
    else:
        if (earlier := target.mask) is not None:
            options = {"start": earlier} | options
        method = kind(weight, **options)
        if importance is not None:
            _order_by([method], [importance])
    _attach_all([target], [method])
    return method


def _refuse_second_mask(target: Target) -> None:
    masking = target.site.masking
    if masking is not None and not isinstance(masking, FixedMask):
        raise ValueError(f"{target.name} {ALREADY_MASKED}")


def _starts_of(targets: list[Target], start: Starts) -> list[Any]:
    """Each tensor's start. A mask that it already has counts as given."""
    for target in targets:
        _refuse_second_mask(target)
    if not isinstance(start, str) and not isinstance(start, Mapping):
        raise TypeError(f'start must be "random", "dense" or a dict, got {type(start).__name__}')
    given = checked_masks(targets, start, "start") if isinstance(start, Mapping) else {}
    masks = [given.get(t.name, t.mask) for t in targets]
    if isinstance(start, Mapping) or (start == "random" and any(m is not None for m in masks)):
        start = "dense"
    return [start if mask is None else mask for mask in masks]


def build_methods(
    weights: list[Tensor],
    start_of_each: list[Any],
    amount: Amount | None,
    seed: int | None,
    importance: list[Tensor] | None = None,
    train_weights: bool = False,
    kind: type[DoubleScorePruning] = DoubleScorePruning,
) -> list[DoubleScorePruning]:
    """One method for each weight, sharing `amount` if there is one. Nothing is attached."""
    keep = None if amount is None else kept_count(amount, sum(w.numel() for w in weights))
    # Under a budget, a tensor's own amount only says that it has no competitors.
    own = None if amount is None else 0
    generator = starts.generator_for(seed)
    methods = [
        kind(weight, amount=own, start=start, train_weights=train_weights, seed=generator)
        for weight, start in zip(weights, start_of_each, strict=True)
    ]
    if importance is not None:
        _order_by(methods, importance)
    if keep is not None:
        Budget(methods, keep)
    return methods


def _mask_together(targets: list[Target], start: Starts, **options: Any) -> None:
    weights = [target.site.weight for target in targets]
    _attach_all(targets, build_methods(weights, _starts_of(targets, start), **options))


def _order_by(methods: list[DoubleScorePruning], importance: list[Tensor]) -> None:
    for method, tensor in zip(methods, importance, strict=True):
        check_same_shape("importance_scores", tensor, "the parameter", method.scores)
    with torch.no_grad():
        for method, scores in zip(methods, starts.scores_in_order(importance), strict=True):
            method.scores.copy_(scores)


def _attach_all(targets: list[Target], methods: list[DoubleScorePruning]) -> None:
    for target, method in zip(targets, methods, strict=True):
        attach(target.sites, method)
        _method_by_weight_id[id(target.site.weight)] = method


def _settle_the_rest(
    model: nn.Module, trainable: list[Target], rest: list[Target], train_weights: bool
) -> None:
    for site in (target.site for target in rest if target.site.masking is None):
        (let_train if train_weights else freeze)(site)
    for target in trainable:
        for original in target.site.originals.values():
            original.requires_grad_(original.is_floating_point())
        let_train(target.site)
    keep_save_pretrained_right(model)
