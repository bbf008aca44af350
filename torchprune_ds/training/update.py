"""From some batches to one update: accumulation, mixed precision and clipping."""

import contextlib
import math
from typing import Any

import torch
from torch import nn

from ..sharding import Ranks
from .batches import Objective, Outcome, batch_size
from .guard import StepGuard


def check_autocast(autocast: torch.dtype | None) -> None:
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast must be torch.bfloat16 or torch.float16, got {autocast!r}")


class Updater:
    def __init__(
        self,
        objective: Objective,
        optimizer: torch.optim.Optimizer,
        ranks: Ranks,
        autocast: torch.dtype | None,
        max_grad_norm: float | None,
    ) -> None:
        check_autocast(autocast)
        if max_grad_norm is not None and not 0 < max_grad_norm < math.inf:
            raise ValueError(f"max_grad_norm must be positive and finite, got {max_grad_norm!r}")
        self.objective, self.optimizer, self.ranks = objective, optimizer, ranks
        self.autocast, self.max_grad_norm = autocast, max_grad_norm
        self.guard = StepGuard(objective.model, optimizer, ranks)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=autocast is torch.float16)

    def backward(self, batches: list[Any]) -> tuple[float, list[Outcome]]:
        """Leave the gradient of the mean loss over all the examples, and return that loss."""
        shares = [1.0]
        if len(batches) > 1:
            batches = list(map(self.objective.on_device, batches))
            sizes = [batch_size(*self.objective.split(batch)) for batch in batches]
            shares = [size / sum(sizes) for size in sizes]
        mean, outcomes = 0.0, []
        for remaining, batch, share in zip(
            range(len(batches), 0, -1), batches, shares, strict=True
        ):
            with self.ranks.without_sync() if remaining > 1 else contextlib.nullcontext():
                with self._precision():
                    outcome = self.objective(batch)
                # Even for a bad loss, since the other ranks wait in their own backward pass.
                self.scaler.scale(outcome.loss if share == 1 else outcome.loss * share).backward()
            mean += share * self.guard.checked_loss(outcome.loss)
            outcomes.append(outcome)
        self.scaler.unscale_(self.optimizer)
        return mean, outcomes

    def check_gradients(self) -> None:
        # In float16 an overflow is expected. The scaler skips that update, and scales less.
        if not self.scaler.is_enabled():
            self.guard.check_gradients()

    def update(self, skip: bool) -> None:
        if not skip:
            if self.max_grad_norm is not None:
                nn.utils.clip_grad_norm_(self.guard.parameters(), self.max_grad_norm)
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        # Inside autocast, the next forward pass would reuse its casts of the old weights.
        torch.clear_autocast_cache()

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self.ranks.device.type, self.autocast)
