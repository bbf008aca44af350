"""The double-score parametrization."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from .. import gradients, selection
from ..schedules import Amount, kept_count
from ..sharding import gathered
from . import starts
from .base import ALREADY_MASKED, Masking
from .budget import Budget
from .optimizer_steps import ForgottenScores
from .selectors import check_tensor

if TYPE_CHECKING:
    from ..search import Search

Competitors = Tensor | Sequence[Tensor] | Mapping[tuple[nn.Module, str], Tensor]


class _Apply:
    """``Module.apply(fn)`` on an instance, and the pruning constructor on the class."""

    def __get__(self, instance: nn.Module | None, owner: Any) -> Any:
        return owner.attached_to if instance is None else nn.Module.apply.__get__(instance)


class DoubleScorePruning(Masking, prune.BasePruningMethod):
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
        seed: for the scores. By default they come from torch's global generator.

    Example:
        >>> layer = nn.Linear(4, 3)
        >>> method = DoubleScorePruning.apply(layer, "weight")
        >>> torch.equal(layer.weight != 0, method.mask)
        True
    """

    PRUNING_TYPE = "unstructured"
    apply = _Apply()
    scores: nn.Parameter
    competitors: nn.Parameter | None
    # How many of the scores and competitors are selected. A buffer if a budget deals it.
    keep: Tensor | int
    rule = gradients.Rule.MAGNITUDE

    def __init__(
        self,
        tensor: Tensor | None = None,
        *,
        amount: Amount | None = None,
        start: starts.Start = "random",
        competitors: Competitors | None = None,
        search: "Search | None" = None,
        train_weights: bool = False,
        seed: int | torch.Generator | None = None,
    ) -> None:
        if tensor is not None:
            check_tensor("the tensor to mask", tensor)
            if gradients.is_straight_through(tensor):
                raise ValueError(f"the tensor {ALREADY_MASKED}")
        super().__init__(torch.Size() if tensor is None else tensor.shape, train_weights)
        if competitors is not None and (amount is not None or search is not None):
            raise ValueError("competitors decide the mask, so give neither amount nor search")
        self.amount = amount
        self.budget: Budget | None = None
        self.is_live = tensor is not None
        # Whether the first mask is worth something already, and so should be changed with care.
        self.warm_start = not (isinstance(start, str) and start == "random")
        if tensor is None:
            self.search, self.given_competitors = search, competitors
            return
        if search is not None:
            raise ValueError(
                "search is for torch's global_unstructured; train a live mask with fit"
            )
        if isinstance(start, Tensor):
            start = selection.as_mask(start, "start").to(tensor.device)
            selection.check_same_shape("start", start, "the tensor", tensor)
        generator = starts.generator_for(seed)
        self.keep = tensor.numel() if amount is None else kept_count(amount, tensor.numel())
        rivals = None
        if competitors is not None:
            selection.check_competitors(competitors)  # type: ignore[arg-type]
            assert isinstance(competitors, Tensor)
            selection.check_same_shape("competitors", competitors, "the tensor", tensor)
            rivals = starts.laid_out_like(tensor, competitors.detach())
        elif amount is None:
            rivals = starts.draw_competitors(tensor, generator)
        scores = starts.draw_scores(tensor, start, rivals, generator)
        if isinstance(competitors, Tensor) and not self.warm_start:
            scores *= competitors.detach().abs().float().median() / starts.THRESHOLD
        self.scores = nn.Parameter(scores)
        # A Parameter, because DDP sends buffers at every step and FSDP does not shard them.
        frozen = None if rivals is None else nn.Parameter(rivals, requires_grad=False)
        self.register_parameter("competitors", frozen)
        self.watch = ForgottenScores(self, tensor)

    @classmethod
    def attached_to(
        cls, module: nn.Module, name: str, importance_scores: Tensor | None = None, **options: Any
    ) -> "DoubleScorePruning":
        """Mask ``module.<name>`` and return the method. Call it as ``DoubleScorePruning.apply``.

        `importance_scores` set the starting order, and `options` go to the constructor.
        """
        from .models import mask_one

        return mask_one(cls, module, name, importance_scores, options)

    def masked(self, weight: Tensor) -> Tensor:
        self._check_live()
        scores, budget = self.scores, self.budget
        if scores.dtype is not torch.float32:
            raise TypeError(
                f"scores must stay float32 but are {scores.dtype}, which would change the mask; "
                "use torch.autocast or cast the model itself"
            )
        leads = budget is not None and budget.starts_pass(self)
        result = gradients.straight_through(
            weight, scores, self.competitors, self.keep, self.rule, self.workspace
        )
        if leads and budget is not None and result.requires_grad:
            result.register_hook(budget.end_pass)
        return result

    @property
    def mask(self) -> Tensor:
        self._check_live()
        if self.budget is not None:
            self.budget.deal()
        return self.mask_as_dealt()

    def mask_as_dealt(self) -> Tensor:
        rivals = None if self.competitors is None else gathered(self.competitors)
        return selection.selected(gathered(self.scores), rivals, self.keep)

    def unordered(self) -> Tensor | None:
        return self.competitors if self.is_live else None

    def join(self, budget: Budget) -> None:
        keep = torch.tensor(self.keep, device=self.scores.device)
        del self.keep
        self.register_buffer("keep", keep)
        self.budget = budget

    def release(self) -> None:
        if self.budget is not None:
            self.budget.leave(self)
            self.budget = None

    @torch.no_grad()
    def restart(self, weight: Tensor, start: starts.Start) -> None:
        """Set the scores anew. The competitors stay."""
        self.scores.copy_(starts.draw_scores(weight, start, self.competitors, torch.Generator()))
        self.warm_start = True

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw scores and competitors again, as a model from the meta device needs."""
        if self.competitors is not None:
            drawn = self.competitors.uniform_(*starts.around_threshold(starts.SPREAD))
            drawn.copy_(starts.ascending(drawn.clone()))
        self.scores.uniform_(*starts.around_threshold(starts.BAND))
        if self.warm_start:
            self.scores.add_(starts.BAND + 2 * starts.SPREAD)

    def extra_repr(self) -> str:
        if self.budget is not None:
            return "global amount"
        return "" if self.amount is None else f"amount={self.amount}"

    def _check_live(self) -> None:
        if not self.is_live:
            raise TypeError(
                "DoubleScorePruning() has no scores; build it as DoubleScorePruning(layer.weight) "
                'or call DoubleScorePruning.apply(layer, "weight")'
            )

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
        for marker in self.markers:
            if marker.module is module:
                return marker.name
        raise ValueError("this method was not applied to that module; use torchprune_ds.remove")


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
