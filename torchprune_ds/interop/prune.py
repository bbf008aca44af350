"""The class that users see: a live mask, and a method for torch's one-shot pruning calls."""

import copy
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from .._compat import NamedPruningHook, drop_pre_hook
from ..masking import starts
from ..masking.base import ALREADY_MASKED, FixedMask, Masking
from ..masking.learned import LearnedMask, order_by
from ..masking.straight_through import is_straight_through
from ..model.attach import attach
from ..model.axes import Axes
from ..model.holders import StaleOptimizerCheck, pretrained_models_around
from ..model.parametrized import own_class
from ..model.patterned import PatternName, fitted_pattern, pattern_of
from ..model.pretrained import guard_save_pretrained
from ..model.selectors import check_tensor, targets_at
from ..model.targets import Site, Target
from ..patterns import selection
from ..patterns.amounts import Amount, kept_count
from ..patterns.base import Pattern
from .search import Search

Competitors = Tensor | Sequence[Tensor] | Mapping[tuple[nn.Module, str], Tensor]

# Lets `apply` on the second owner of a tied weight find the first owner's method.
_method_by_weight_id: "weakref.WeakValueDictionary[int, DoubleScorePruning]"
_method_by_weight_id = weakref.WeakValueDictionary()


class _Unattached(NamedPruningHook):
    """Shows ``prune.is_pruned`` a mask that does not know its module, by a hook on the mask."""

    def remove(self, module: nn.Module) -> None:
        raise RuntimeError("this mask was registered by hand; use torchprune_ds.remove")


class _Apply:
    """``Module.apply(fn)`` on an instance, and the pruning constructor on the class."""

    def __get__(self, instance: nn.Module | None, owner: Any) -> Callable[..., Any]:
        return owner.attached_to if instance is None else nn.Module.apply.__get__(instance)


class DoubleScorePruning(LearnedMask, prune.BasePruningMethod):
    r"""Learns a mask for a frozen tensor, at a density of the mask's own choosing.

    A tensor :math:`W` of :math:`n` entries gets trainable scores :math:`S` and frozen competitors
    :math:`T`. The :math:`n` largest of the :math:`2n` values :math:`|S|, |T|` are selected, and the
    layer computes with :math:`W \odot H`, where :math:`H` is the part of the selection that lies
    in :math:`S`. The gradient passes straight through the selection:

    .. math:: \partial L / \partial S = \partial L / \partial (W \odot H) \odot W \odot sign(S)

    See Christopherson, Baretz, Colgrove and Dandan, *Double-Scoring: Reliable Extraction of Strong
    Lottery Tickets*, arXiv 2607.20555.

    Args:
        tensor: the tensor to mask. Leave it out for torch's ``prune.global_unstructured``.
        amount: remove exactly this fraction (float) or count (int). There is then no :math:`T`,
            and the method is edge-popup.
        start: ``"random"``, ``"dense"`` (keep everything, for trained weights) or a mask.
        competitors: :math:`T`. For torch's call, one tensor for each of its ``parameters`` in their
            order, as a list or a dict, or all of them joined.
        search: for torch's call, a :class:`Search` that learns the mask inside it.
        train_weights: let gradients reach :math:`W` too.
        pattern: ``"N:M"`` or a block's shape, as in :func:`double_score`. Given a bare tensor,
            its second axis is taken for the inputs.
        seed: for the scores. By default they come from torch's global generator.

    Example:
        >>> layer = nn.Linear(4, 3)
        >>> method = DoubleScorePruning.apply(layer, "weight")
        >>> torch.equal(layer.weight != 0, method.mask)
        True
    """

    PRUNING_TYPE = "unstructured"
    apply = _Apply()

    def __init__(
        self,
        tensor: Tensor | None = None,
        *,
        amount: Amount | None = None,
        start: starts.Start = "random",
        competitors: Competitors | None = None,
        search: Search | None = None,
        train_weights: bool = False,
        pattern: PatternName | Pattern = None,
        seed: int | torch.Generator | None = None,
    ) -> None:
        if competitors is not None and (amount is not None or search is not None):
            raise ValueError("competitors decide the mask, so give neither amount nor search")
        self.is_live, self.amount = tensor is not None, amount
        if tensor is None:
            if pattern is not None:
                raise ValueError("torch's call flattens the tensors; give double_score the pattern")
            Masking.__init__(self, torch.Size(), train_weights)
            self.search, self.given_competitors = search, competitors
            return
        check_tensor("the tensor to mask", tensor)
        if is_straight_through(tensor):
            raise ValueError(f"the tensor {ALREADY_MASKED}")
        if search is not None:
            raise ValueError(
                "search is for torch's global_unstructured; train a live mask with fit"
            )
        if not isinstance(pattern, Pattern):
            pattern = fitted_pattern(pattern, "the tensor", tensor.shape, Axes())
        super().__init__(
            tensor,
            pattern=pattern,
            amount=amount,
            start=start,
            competitors=competitors,  # type: ignore[arg-type]
            train_weights=train_weights,
            seed=seed,
        )
        StaleOptimizerCheck(self.scores, tensor)
        self.unattached: _Unattached | None = _Unattached("")
        self.register_forward_pre_hook(self.unattached)

    def __deepcopy__(self, memo: dict[int, object]) -> "DoubleScorePruning":
        if self.is_live and self.unattached is not None:
            _separate_the_copy_of_the_owner(memo)
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    @classmethod
    def attached_to(
        cls, module: nn.Module, name: str, importance_scores: Tensor | None = None, **options: Any
    ) -> "DoubleScorePruning":
        """Mask ``module.<name>`` and return the method. Call it as ``DoubleScorePruning.apply``.

        `importance_scores` set the starting order, and `options` go to the constructor.
        """
        (target,) = targets_at([(module, name)])
        refuse_second_mask(target)
        weight = target.site.weight
        method = _method_by_weight_id.get(id(weight))
        owners = [] if method is None else [Site(o.module, o.name) for o in method.owners]
        if method is None or not any(o.masking is method and o.weight is weight for o in owners):
            if (earlier := target.mask) is not None:
                options = {"start": earlier} | options
            pattern = options.pop("pattern", None)
            method = cls(weight, pattern=pattern_of(target, pattern), **options)
            if importance_scores is not None:
                order_by([method], [importance_scores])
        elif options or importance_scores is not None:
            raise ValueError(f"{target.name} is tied to a masked tensor, and takes no options")
        method.attach(target, from_model=False)
        return method

    def attach(self, target: Target, from_model: bool) -> None:
        """Unless `target` was read `from_model`, its ties and the model around it are unknown."""
        attach(target.sites, self, are_all=from_model)
        _method_by_weight_id[id(target.site.weight)] = self
        for model in () if from_model else pretrained_models_around(target.site.module):
            guard_save_pretrained(model)
        drop_pre_hook(self, self.unattached)
        self.unattached = None

    def right_inverse(self, weight: Tensor) -> Tensor:
        if not self.is_live:
            raise TypeError(
                "DoubleScorePruning() has no scores; build it as DoubleScorePruning(layer.weight) "
                'or call DoubleScorePruning.apply(layer, "weight")'
            )
        return super().right_inverse(weight)

    def extra_repr(self) -> str:
        return super().extra_repr() if self.is_live else f"amount={self.amount}"

    # What torch.nn.utils.prune calls.

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """One fixed mask. In torch's global call, `t` joins the entries that are not yet pruned."""
        if self.is_live:
            mask = self.mask
        elif self.search is not None:
            mask = self.search.learn_mask(t, self.amount)
        elif self.given_competitors is not None:
            rivals = _surviving_competitors(self.given_competitors, t)
            mask = selection.double_score_mask(t, rivals)
        else:
            keep = kept_count(0.5 if self.amount is None else self.amount, t.numel())
            mask = selection.top_k_mask(t.abs(), keep)
            warnings.warn(
                "torch's global_unstructured fixes a mask once, so this one was ranked by "
                "magnitude; to learn it, call torchprune_ds.global_unstructured, or pass "
                "search=torchprune_ds.Search(...)",
                stacklevel=5,
            )
        return default_mask * mask

    def apply_mask(self, module: nn.Module) -> Tensor:
        return getattr(module, self._name_in(module))

    def remove(self, module: nn.Module) -> None:
        prune.remove(module, self._name_in(module))

    def _name_in(self, module: nn.Module) -> str:
        for owner in self.owners:
            if owner.module is module:
                return owner.name
        raise ValueError("this method was not applied to that module; use torchprune_ds.remove")


def refuse_second_mask(target: Target) -> None:
    masking = target.site.masking
    if masking is not None and not isinstance(masking, FixedMask):
        raise ValueError(f"{target.name} {ALREADY_MASKED}")


def _separate_the_copy_of_the_owner(memo: dict[int, object]) -> None:
    """Under torch's class, ``parametrize.cached`` would serve a copy its original's weights.

    A mask that was registered by hand meets its module only here, among the unfinished copies.
    """
    unfinished = (m for m in reversed(memo.values()) if isinstance(m, nn.Module) and not vars(m))
    if isinstance(next(unfinished, None), parametrize.ParametrizationList):
        owner = next((m for m in unfinished if type(m) is not nn.ModuleDict), None)
        if owner is not None and type(owner).__name__.startswith("Parametrized"):
            owner.__class__ = own_class(type(owner))


def _surviving_competitors(competitors: Competitors, scores: Tensor) -> Tensor:
    if isinstance(competitors, Mapping):
        parts = []
        for (module, name), tensor in competitors.items():
            selection.check_same_shape("competitors", tensor, name, getattr(module, name))
            earlier = getattr(module, name + "_mask", None)
            parts.append(tensor if earlier is None else tensor[earlier == 1])
    else:
        parts = [competitors] if isinstance(competitors, Tensor) else list(competitors)
    joined = torch.cat([part.reshape(-1) for part in parts])
    if joined.numel() != scores.numel():
        raise ValueError(
            f"there are {joined.numel()} competitors for {scores.numel()} unpruned entries; if "
            "some are already pruned, give competitors as a dict keyed by (module, name)"
        )
    return joined.view(scores.shape).to(scores.device)
