"""The mask that learns: scores, and either competitors or a count."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..kernels.bits import unpack_bits
from ..patterns import selection
from ..patterns.amounts import Amount, kept_units
from ..patterns.base import Pattern
from ..patterns.budget import Budget
from ..patterns.entries import ENTRIES, Entries
from ..sharding import gathered
from . import starts
from .base import Masking
from .straight_through import straight_through


class LearnedMask(Masking):
    """``DoubleScorePruning`` without torch's pruning protocol. That class has the arguments."""

    scores: nn.Parameter
    competitors: nn.Parameter | None
    # How many of the scores and competitors are selected. A buffer under a budget.
    keep: Tensor | int
    budget: Budget | None = None
    # Its place among the members of the budget.
    place = 0

    def __init__(
        self,
        tensor: Tensor,
        *,
        amount: Amount | None = None,
        start: starts.Start = "random",
        competitors: Tensor | None = None,
        train_weights: bool = False,
        seed: int | torch.Generator | None = None,
        pattern: Pattern = ENTRIES,
    ) -> None:
        super().__init__(tensor.shape, train_weights)
        self.pattern = pattern
        # Whether the first mask is worth something already, and so should be changed with care.
        self.warm_start = not (isinstance(start, str) and start == "random")
        if isinstance(start, Tensor):
            start = selection.as_mask(start, "start").to(tensor.device)
            selection.check_same_shape("start", start, "the tensor", tensor)
        generator, sizes = starts.generator_for(seed), pattern.reduce(tensor.detach().abs())
        count = pattern.fixed_count(tensor.shape)
        if count is not None and (amount is not None or competitors is not None):
            raise ValueError(f"the pattern {pattern} decides what is kept, so it takes no amount")
        if amount is not None:
            count = kept_units(amount, sizes.numel(), pattern.unit_size)
        self.keep = sizes.numel() if count is None else count
        rivals = None
        if competitors is not None:
            selection.check_competitors(competitors)
            selection.check_same_shape("competitors", competitors, "the tensor", sizes)
            rivals = starts.laid_out_like(sizes, competitors.detach())
        elif count is None:
            rivals = starts.default_competitors(sizes)
        scores = starts.draw_scores(sizes, self._by_unit(start), rivals, generator)
        if competitors is not None and not self.warm_start:
            scores *= competitors.detach().abs().float().median() / starts.THRESHOLD
        self.scores = nn.Parameter(scores)
        # A Parameter, because DDP sends buffers at every step and FSDP does not shard them.
        frozen = None if rivals is None else nn.Parameter(rivals, requires_grad=False)
        self.register_parameter("competitors", frozen)
        for name, value in self._saved_settings().items():
            self.register_buffer(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.budget is not None:
            self.budget.members.setdefault(self.place, self)

    def masked(self, weight: Tensor) -> Tensor:
        scores, budget = self.scores, self.budget
        if scores.dtype is not torch.float32:
            raise TypeError(
                f"scores must stay float32 but are {scores.dtype}, which would change the mask; "
                "use torch.autocast or cast the model itself"
            )
        opens_pass = budget is not None and budget.before_read(self.place)
        result = straight_through(weight, scores, self.competitors, self.keep, self.pattern)
        if opens_pass and budget is not None and result.requires_grad:
            result.register_hook(budget.end_pass)
        return result

    @property
    def mask(self) -> Tensor:
        if self.budget is not None:
            self.budget.renew()
        return self.mask_for_share()

    def mask_in_use(self) -> Tensor:
        if self.budget is not None:
            self.budget.before_read(self.place)
        return self.mask_for_share()

    def mask_for_share(self) -> Tensor:
        """H, without renewing a budget."""
        return self.pattern.expand(self.kept_units(), self.shape)

    def kept_units(self) -> Tensor:
        """A flag for each score, without renewing a budget."""
        rivals = None if self.competitors is None else gathered(self.competitors)
        bits, channels_last = self.pattern.select(gathered(self.scores), rivals, self.keep)
        return unpack_bits(bits, self.scores.shape, channels_last)

    def join(self, budget: Budget, place: int) -> None:
        """Leave it to `budget` how many units are kept."""
        share = self.saved_keep
        del self.keep, self.saved_keep
        self.register_buffer("keep", share)  # type: ignore[arg-type]
        self.budget, self.place, budget.members[place] = budget, place, self

    def release(self) -> None:
        if self.budget is not None:
            self.budget.leave(self.place)
            self.budget = None

    @torch.no_grad()
    def restart(self, weight: Tensor, start: starts.Start) -> None:
        """Scores for `start`, in the order of the magnitudes of `weight`. The competitors stay."""
        sizes, units = self.pattern.reduce(weight.abs()), self._by_unit(start)
        self.scores.copy_(starts.draw_scores(sizes, units, self.competitors, torch.Generator()))
        self.warm_start = True

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw scores and competitors again. ``to_empty`` does this for a meta model."""
        if self.competitors is not None:
            self.competitors.uniform_(*starts.around_threshold(starts.SPREAD))
        self.scores.uniform_(*starts.around_threshold(starts.BAND))
        if self.warm_start:
            self.scores.add_(starts.BAND + 2 * starts.SPREAD)
        if self.budget is not None:
            self.budget.end_pass()

    def extra_repr(self) -> str:
        settings = [f"pattern={self.pattern}"] if type(self.pattern) is not Entries else []
        if self.competitors is None:
            settings.append(f"keep={self.keep}" if self.budget is None else "global amount")
        return ", ".join(settings)

    def _by_unit(self, start: starts.Start) -> starts.Start:
        return self.pattern.reduce(start).bool() if isinstance(start, Tensor) else start

    def _saved_settings(self) -> dict[str, Tensor]:
        """Buffers that carry settings through a state dict. Nothing else reads them.

        Weight averaging and ``to_empty`` overwrite buffers, and must not change these settings.
        """
        settings = {"saved_warm_start": int(self.warm_start)}
        if self.competitors is None and isinstance(self.keep, int):
            settings["saved_keep"] = self.keep
        return {name: torch.tensor(n, device=self.scores.device) for name, n in settings.items()}

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update({prefix + name: value for name, value in self._saved_settings().items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        given = {
            k.removeprefix(prefix): v for k, v in state.items() if not getattr(v, "is_meta", 1)
        }
        settings = self._saved_settings()
        if given.get("scores", self.scores).shape == self.scores.shape:
            self.warm_start = bool(given.get("saved_warm_start", self.warm_start))
            if "saved_keep" in settings:
                self.keep = int(given.get("saved_keep", self.keep))
        # The first format of state dicts lacks the settings.
        for name, value in settings.items():
            state.setdefault(prefix + name, value)
        super()._load_from_state_dict(state, prefix, *args)
        if self.budget is not None:
            self.budget.end_pass()
            if "keep" in given:
                self.budget.loaded.add(self.place)


Learned = TypeVar("Learned", bound=LearnedMask)


def build_masks(
    kind: type[Learned],
    weights: list[Tensor],
    start_of_each: list[starts.Start],
    amount: Amount | None,
    seed: int | None,
    importance: list[Tensor] | None = None,
    train_weights: bool = False,
    patterns: list[Pattern] | None = None,
) -> list[Learned]:
    """One mask for each weight, sharing `amount` if there is one. Nothing is attached."""
    patterns, keep = patterns or [ENTRIES] * len(weights), None
    if amount is not None:
        unit = patterns[0].unit_size
        keep = kept_units(amount, sum(weight.numel() for weight in weights) // unit, unit)
    # Under a budget, a tensor's own amount only says that it has no competitors.
    own, generator = None if amount is None else 0, starts.generator_for(seed)
    options: dict[str, Any] = {"amount": own, "train_weights": train_weights, "seed": generator}
    masks = [
        kind(weight, start=start, pattern=pattern, **options)
        for weight, start, pattern in zip(weights, start_of_each, patterns, strict=True)
    ]
    if importance is not None:
        order_by(masks, importance)
    if keep is not None:
        budget = Budget(keep, len(masks))
        for place, mask in enumerate(masks):
            mask.join(budget, place)
        budget.renew()
    return masks


@torch.no_grad()
def order_by(masks: Sequence[LearnedMask], importance: list[Tensor]) -> None:
    """Order the scores by `importance`. Without an amount, a warm start keeps its mask."""
    for mask, tensor in zip(masks, importance, strict=True):
        selection.check_same_shape("importance_scores", tensor, "the parameter", mask)  # type: ignore[arg-type]
    importance = [m.pattern.reduce(t.abs()) for m, t in zip(masks, importance, strict=True)]
    for mask, scores in zip(masks, starts.scores_in_order(importance), strict=True):
        if mask.warm_start and mask.competitors is not None:
            mask.restart(mask.pattern.expand(scores.to(mask.scores.device), mask.shape), mask.mask)
        else:
            mask.scores.copy_(scores)
