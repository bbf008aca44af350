"""Shrinking a gradient along the few input directions that dominate it.

A layer's inputs share a mean and a few strong components, so most of every gradient pushes whole
rows of scores to and fro together. Levelling those directions gives the others a larger step.
They are the top right singular vectors of the gradients, tracked by subspace iteration.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..devices import float64_device
from ..kernels.contract import VARIANCE_FLOOR, Damping

# One more is tracked, and sets the level to which these are brought down.
DIRECTIONS = 8
MEMORY = 0.9
# The directions are renewed at every step at first, and then at these intervals.
EARLY_STEPS = 20
OBSERVE_EVERY = 4
RENEW_EVERY = 16
# Dividing dL/dS by a weight below this fraction of the typical one would magnify any penalty in it.
SMALL_WEIGHT = 0.03


def begin(state: dict[str, Any], width: int, weight_size: float, device: torch.device) -> None:
    """Add to the optimizer's `state` for a matrix with `width` inputs."""
    generator = torch.Generator().manual_seed(0)
    shape = min(DIRECTIONS + 1, width), width
    start = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    basis = torch.linalg.qr(start.T).Q.T.contiguous().to(device)
    state.update(basis=basis, products=torch.zeros_like(basis), shrink=basis.new_zeros(len(basis)))
    state["weight_floor"] = (SMALL_WEIGHT * weight_size) ** 2 + VARIANCE_FLOOR


def prepare(state: dict[str, Any], weight: Tensor) -> Damping:
    """What to apply at ``state["step"]``, which counts from 1."""
    step = state["step"]
    if 1 < step <= EARLY_STEPS or step % RENEW_EVERY == 0:
        _renew(state)
    observing = step < EARLY_STEPS or step % OBSERVE_EVERY == 0
    observed = torch.zeros_like(state["basis"]) if observing else None
    return Damping(weight, state["weight_floor"], state["basis"], state["shrink"], observed)


def finish(state: dict[str, Any], damping: Damping, total: Callable[[Tensor], Tensor]) -> None:
    """`total` adds a tensor up over the ranks that hold the matrix's other rows."""
    if damping.products is not None:
        state["products"].mul_(MEMORY).add_(total(damping.products))


def _renew(state: dict[str, Any]) -> None:
    products = state["products"]
    # Without a floor, rounding noise would choose the directions that the gradient lacks.
    floor = 1e-3 * products.norm(dim=1).max() + 1e-15
    tall = (products + floor * state["basis"]).T.to(float64_device(products))
    basis, triangle = (factor.to(products.device) for factor in torch.linalg.qr(tall))
    energy = triangle.diagonal().abs().clamp(min=floor)
    state["basis"] = (basis * torch.where(triangle.diagonal() < 0, -1, 1)).T.contiguous()
    state["shrink"] = 1 - (energy.min() / energy).sqrt()
