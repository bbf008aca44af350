"""Shrinking a gradient along the few input directions that dominate it.

A layer's inputs share a mean and a few strong components, so most of every gradient pushes whole
rows of scores to and fro together. Levelling those directions lets the rest be heard.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .kernels.portable import Damping

# One more is tracked, and sets the level to which these are brought down.
DIRECTIONS = 8
MEMORY = 0.9
# The directions are renewed at every step at first, and then at these intervals.
EARLY_STEPS = 20
OBSERVE_EVERY = 4
RENEW_EVERY = 16


class Damper:
    """Tracks the top right singular vectors of one matrix's gradients by subspace iteration."""

    def __init__(self, width: int, device: torch.device, total: Callable[[Tensor], Tensor]) -> None:
        generator = torch.Generator().manual_seed(0)
        shape = min(DIRECTIONS + 1, width), width
        start = torch.randn(shape, generator=generator, dtype=torch.float32)
        self.basis = torch.linalg.qr(start.T).Q.T.contiguous().to(device)
        self.image = torch.zeros_like(self.basis)
        self.shrink = self.basis.new_zeros(len(self.basis))
        self.total = total

    def at(self, step: int) -> Damping:
        """What to apply at this step. Steps count from 1."""
        if 1 < step <= EARLY_STEPS or step % RENEW_EVERY == 0:
            self._renew(self.total(self.image))
        observing = step < EARLY_STEPS or step % OBSERVE_EVERY == 0
        return Damping(self.basis, self.shrink, self.image.mul_(MEMORY) if observing else None)

    def _renew(self, image: Tensor) -> None:
        # Without a floor, rounding noise would choose the directions that the gradient lacks.
        floor = 1e-3 * image.norm(dim=1).max() + 1e-15
        basis, triangle = torch.linalg.qr((image + floor * self.basis).T)
        energy = triangle.diagonal().abs().clamp(min=floor)
        self.basis = (basis * torch.where(triangle.diagonal() < 0, -1, 1)).T.contiguous()
        self.shrink = 1 - (energy.min() / energy).sqrt()
