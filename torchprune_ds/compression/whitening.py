"""Gradients as they would be if a layer's inputs were uncorrelated.

A few input directions dominate a plain gradient, and push whole rows of scores to and fro together.
Without them, what is left of an entry's gradient says what no other entry could do in its place.
"""

import torch
from torch import Tensor

from ..masking.learned import LearnedMask
from .layer import Layer

# Added to the correlations. Less would magnify the noise in rare directions.
DAMPING = 0.3


class Whitener:
    def __init__(self, layer: Layer) -> None:
        """It takes the place of the layer's Gram matrix, and keeps none of its other tensors."""
        norms = layer.input_norms()
        self.matrix = layer.inverse_correlations(DAMPING).div_(norms.mT).mul_(norms)
        self.axes = layer.axes

    def __call__(self, gradient: Tensor) -> Tensor:
        assert self.axes is not None
        result, (groups, _, width) = torch.empty_like(gradient), self.matrix.shape
        rows, view = self.axes.by_output(gradient), self.axes.by_output(result)
        with torch.autocast(gradient.device.type, enabled=False):
            view.copy_((rows.reshape(groups, -1, width).float() @ self.matrix).view(view.shape))
        return result


class WhitenedMask(LearnedMask):
    """Its scores learn from the whitened gradient."""

    whitener: Whitener | None = None

    def masked(self, weight: Tensor) -> Tensor:
        result = super().masked(weight)
        if self.whitener is not None and result.requires_grad:
            result.register_hook(self.whitener)
        return result
