"""From a plain model and an example to channel masks that learn."""

import numbers
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..masking.channels import ChannelMask, ChannelScores
from ..model.attach import attach
from ..model.selectors import Selector, matched_by, usual_targets
from ..model.targets import Target, targets_of
from ..patterns.channels import NOUNS, Channels
from ..training.calls import Call
from .layout import Layout, Slice
from .survey import channels_of, survey, with_widths

PATTERN = "channels"


def check_channel_options(pattern: Any, cost: Any, multiple: Any, uniform: bool) -> bool:
    """Returns whether the pattern is this one."""
    if cost not in NOUNS:
        raise ValueError(f'cost must be "parameters" or "flops", got {cost!r}')
    if not isinstance(multiple, numbers.Integral) or multiple < 1:
        raise ValueError(f"multiple must be a positive integer, got {multiple!r}")
    if pattern != PATTERN and (cost, multiple, uniform) != ("parameters", 1, False):
        raise ValueError(f'cost, multiple and uniform are options of pattern="{PATTERN}"')
    return pattern == PATTERN


@dataclass
class Gating:
    """The units of one model."""

    layout: Layout
    channels: Channels
    # The input axes of matrices, at which units are switched off.
    gates: list[tuple[Target, Slice]]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        example: Call,
        selected: list[Target],
        exclude: Selector,
        multiple: int,
        uniform: bool,
    ) -> "Gating":
        targets, names = targets_of(model), {target.name for target in selected}
        matrices = {t.name for t in usual_targets(model, targets) if t.site.weight.dim() > 1}
        excluded = (matrices - names) | matched_by(exclude, "exclude", model)
        layout = with_widths(model, survey(model, example, excluded), multiple, uniform)
        if not layout.groups:
            reasons = "".join(f"; {name}: {why}" for name, why in list(layout.whole.items())[:3])
            raise ValueError(f"no channel of this model can be removed{reasons}")
        by_name = {target.name: target for target in targets}
        gates = [(by_name[part.name], part) for part in layout.slices() if part.reads]
        return cls(layout, channels_of(model, layout, names), gates)

    def magnitudes(self) -> Tensor:
        """The norm of the weights that read each unit, over its group's mean."""
        squares = torch.zeros(sum(self.channels.sizes) + 1, device="cpu")
        for target, part in self.gates:
            weight = target.site.weight.detach().movedim(part.axis, 0).flatten(1)
            squares.index_add_(0, part.units % len(squares), weight.float().square().sum(1).cpu())
        norms = squares[:-1].sqrt().split(self.channels.sizes)
        return torch.cat([norm / norm.mean().clamp(min=1e-30) for norm in norms])

    def attach(self, targets: list[Target], scores: ChannelScores, trains: list[bool]) -> None:
        """`targets` are those of the gates, or their twins in a replica."""
        for place, (target, (_, part)) in enumerate(zip(targets, self.gates, strict=True)):
            mask = ChannelMask(target.site.weight, part.axis, part.units, scores, trains[place])
            if not place:
                mask.add_module("shared", scores.to(target.site.weight.device))
            attach(target.sites, mask)


class Unsaved(tuple[Call]):
    """An example that copies of a model share, and that no pickle of it gives away."""

    @classmethod
    def of(cls, example: Call) -> "Unsaved":
        return cls([example._replace(target=None, real=[]).to(torch.device("cpu"))])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unsaved":
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[()]]:
        return tuple, ()
