"""Speeding up the masks of a trained model, in the layers and for as long as that is safe.

A layer whose outputs are normalised one by one, as by BatchNorm, stands ten times the rate that
others do. It needs that rate for a distant task, and is harmed by it on a near one. The gradient
on a new batch tells the two apart: it says whether going further the way that the masks have gone
would lower the loss. While it would, the rate grows, and otherwise it falls back.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.bits import pack_bits, unpack_bits
from ..model.axes import Axes
from ..sharding import gathered
from .scores import ScoreUpdate

MAX_GAIN = 10
# Each observation multiplies or divides the gain by about e to this power.
SPEED = 0.3
MEMORY = 0.9
# In a run of any length. Each selects those layers' masks again, and waits for the device.
OBSERVATIONS = 100
# A row's slopes add up to about their norm, or to rounding errors if its scale does not matter.
CANCELLED = 0.05


def steering_settings(steps: int) -> dict[str, Any]:
    return {
        "steer_every": math.ceil(steps / OBSERVATIONS),
        # A short run has little evidence, and no time to mend a mistake.
        "steer_speed": SPEED * min(steps / OBSERVATIONS, 1),
        "steps_taken": 0,
        "gain": 1.0,
        "benefit_square": 0.0,
    }


def steer(
    group: dict[str, Any], updates: Sequence[ScoreUpdate], states: Sequence[dict[str, Any]]
) -> None:
    """Bring ``group["gain"]`` up to date from the gradients that the scores hold."""
    group["steps_taken"] += 1
    if (group["steps_taken"] - 1) % group["steer_every"]:
        return
    watched = [
        (update, state)
        for update, state in zip(updates, states, strict=True)
        if state.get("steered") is not False and update.mask.scores.grad is not None
    ]
    for budget in dict.fromkeys(update.mask.budget for update, _ in watched):
        if budget is not None:
            budget.renew()
    benefit = sum(_benefit(update, state) for update, state in watched)
    if benefit and math.isfinite(benefit):
        usual = group["benefit_square"] or benefit**2
        usual = group["benefit_square"] = MEMORY * usual + (1 - MEMORY) * benefit**2
        gain = group["gain"] * math.exp(group["steer_speed"] * benefit / math.sqrt(usual))
        group["gain"] = min(max(gain, 1.0), MAX_GAIN)


def _benefit(update: ScoreUpdate, state: dict[str, Any]) -> float:
    """How fast the loss falls along the line from the first mask through the present one."""
    scores, now = update.mask.scores, update.mask.kept_units()
    assert scores.grad is not None
    grad = gathered(scores.grad)
    slope = torch.where(gathered(scores.detach()) < 0, -grad, grad)
    if "start" not in state:
        # Seen as floats, since loading an optimizer casts its state to the parameter's dtype.
        bits = pack_bits(torch.nn.functional.pad(now.flatten(), (0, -now.numel() % 32)))
        state.update(start=bits.view(torch.float32), steered=None)
    if state["steered"] is None and slope.any():
        state["steered"] = _ignores_scale(slope * now, update.axes)
    if not state["steered"]:
        return 0.0
    start = unpack_bits(state["start"].view(torch.uint8), now.shape)
    return float(slope.mul_(start.to(torch.int8).sub_(now.to(torch.int8))).sum())


def _ignores_scale(slope: Tensor, axes: Axes) -> bool:
    """A row's slopes add up to the derivative of the loss by that row's scale."""
    if slope.dim() <= axes.depth:
        return False
    return bool(axes.by_output(slope).flatten(axes.depth).sum(-1).norm() < CANCELLED * slope.norm())
