"""How rates change over training."""

import math
from typing import Any

import torch

WARMUP = 0.1


def cosine_decay(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


class WarmupDecay(torch.optim.lr_scheduler.LRScheduler):
    """A linear warm-up, times a decay that reaches zero after `steps` updates."""

    def __init__(self, optimizer: torch.optim.Optimizer, steps: int | None) -> None:
        self.steps = steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        groups = zip(self.base_lrs, self.optimizer.param_groups, strict=False)
        return [peak * self._factor(group) for peak, group in groups]

    def go_to(self, step: int, steps: int | None) -> None:
        """Set the rates for any step. They stay at their peaks while `steps` is unknown."""
        self.last_epoch, self.steps = step, steps
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=False):
            group["lr"] = rate

    def _factor(self, group: dict[str, Any]) -> float:
        if self.steps is None:
            return 1.0
        progress = min(self.last_epoch / self.steps, 1)
        power = group.get("decay_power")
        decay = cosine_decay(progress) if power is None else (1 - progress) ** power
        warmup = max(WARMUP * self.steps, group.get("least_warmup", 1))
        return min((self.last_epoch + 1) / warmup, 1) * decay
