"""Masks of whole channels. One vector of scores serves a model, and gates its matrices' inputs.

The layers that write a dropped channel keep running. Were they masked too, its score would get no
gradient, and it could never come back.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..patterns.budget import uncompiled
from ..patterns.channels import Channels, CostName
from ..sharding import is_sharded
from . import starts
from .base import Masking
from .learned import LearnedMask


class ChannelScores(LearnedMask):
    """A score for each unit, and either competitors or a budget. It masks nothing by itself."""

    def __init__(
        self,
        channels: Channels,
        importance: Tensor,
        allowance: int | None,
        cost: CostName,
        start: starts.Start = "random",
        seed: int | None = None,
    ) -> None:
        super().__init__(
            importance, amount=None if allowance is None else 0, start=start, seed=seed
        )
        self.channels, self.cost = channels, cost
        if allowance is not None:
            # What the model may cost, which a state dict carries as it does any amount.
            self.keep = allowance
        # Every gate asks, so the answer is kept beside what it was computed from.
        self.last: tuple[Tensor, Any, Tensor] | None = None

    def kept_units(self) -> Tensor:
        return uncompiled(ChannelScores._select)(self)

    def _select(self) -> Tensor:
        if is_sharded(self.scores):
            raise RuntimeError(
                "channel scores cannot be sharded; use DDP, or shrink the model first"
            )
        parts: list[Tensor] = (
            [self.scores] if self.competitors is None else [self.scores, self.competitors]
        )
        now = torch.stack(parts).detach().cpu()
        if self.last is None or self.last[1] != self.keep or not torch.equal(self.last[0], now):
            if not now.isfinite().all():
                raise RuntimeError("a score is NaN or infinite; check the data and the rate")
            if self.competitors is None:
                kept = self.channels.within(now[0], int(self.keep), self.cost)
            else:
                kept = self.channels.against(*now)
            self.last = now, self.keep, kept
        return self.last[2].to(self.scores.device)

    def gates(self) -> Tensor:
        """0 or 1 for each unit, with the gradient of ``|S|``; and a last 1 for what is no unit."""
        scores = self.scores
        zero = torch.where(scores < 0, -1, 1) * (scores - scores.detach())
        return nn.functional.pad(zero + self.kept_units(), (0, 1), value=1)


class ChannelMask(Masking):
    """Gates one axis of a weight. `units` gives each position's unit, or -1."""

    source: ChannelScores
    units: Tensor

    def __init__(
        self, weight: Tensor, axis: int, units: Tensor, source: ChannelScores, train_weights: bool
    ) -> None:
        super().__init__(weight.shape, train_weights)
        shape = [-1 if other == axis else 1 for other in range(weight.dim())]
        self.register_buffer("units", units.view(shape).to(weight.device), persistent=False)
        # Not a child, or every mask would list the scores in the state dict.
        vars(self)["source"] = source

    @property
    def mask(self) -> Tensor:
        return self._gates().detach().bool().expand(self.shape).contiguous()

    def masked(self, weight: Tensor) -> Tensor:
        return weight * self._gates().to(weight.dtype)

    def _gates(self) -> Tensor:
        return self.source.gates().to(self.units.device)[self.units]
