"""Shrinking a gradient along the few input directions that dominate it.

A layer's inputs share a mean and a few strong components, so most of every gradient pushes whole
rows of scores to and fro together. Levelling those directions gives the others a larger step.
"""

from collections.abc import Callable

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


class Damper:
    """Tracks the top right singular vectors of one matrix's gradients by subspace iteration."""

    def __init__(
        self, width: int, weight_size: float, like: Tensor, total: Callable[[Tensor], Tensor]
    ) -> None:
        """`total` adds a tensor up over the ranks that hold the matrix's other rows."""
        generator = torch.Generator().manual_seed(0)
        shape = min(DIRECTIONS + 1, width), width
        start = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        self.basis = torch.linalg.qr(start.T).Q.T.contiguous().to(like.device)
        self.products = torch.zeros_like(self.basis)
        self.shrink = self.basis.new_zeros(len(self.basis))
        self.floor, self.total = (SMALL_WEIGHT * weight_size) ** 2 + VARIANCE_FLOOR, total

    def at(self, step: int, weight: Tensor) -> Damping:
        """What to apply at this step. Steps count from 1."""
        if 1 < step <= EARLY_STEPS or step % RENEW_EVERY == 0:
            self._renew(self.total(self.products))
        observing = step < EARLY_STEPS or step % OBSERVE_EVERY == 0
        products = self.products.mul_(MEMORY) if observing else None
        return Damping(weight, self.floor, self.basis, self.shrink, products)

    def _renew(self, products: Tensor) -> None:
        # Without a floor, rounding noise would choose the directions that the gradient lacks.
        floor = 1e-3 * products.norm(dim=1).max() + 1e-15
        tall = (products + floor * self.basis).T.to(float64_device(products))
        basis, triangle = (factor.to(products.device) for factor in torch.linalg.qr(tall))
        energy = triangle.diagonal().abs().clamp(min=floor)
        self.basis = (basis * torch.where(triangle.diagonal() < 0, -1, 1)).T.contiguous()
        self.shrink = 1 - (energy.min() / energy).sqrt()
