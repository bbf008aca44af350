"""Seeded random weights that any platform can regenerate bit for bit."""

import functools
import math
import numbers
import statistics
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from .axes import fan_in, is_bias
from .selectors import Selector, choose
from .targets import Model, targets_of

DISTRIBUTIONS = ("signed_constant", "kaiming_normal", "kaiming_uniform")
LEVELS = 1 << 16
CHUNK = 1 << 20
# Smaller steps in the logits make the last flips less noisy.
LAST_LAYER_GAIN = 0.7


class Recipe(TypedDict):
    """All that is needed to draw one tensor again. Tickets store it."""

    distribution: str
    seed: int
    stream: int
    scale: float


def init_weights(
    model: Model,
    seed: int,
    *,
    distribution: str = "signed_constant",
    density: float = 0.5,
    include: Selector = None,
    exclude: Selector = None,
) -> Model:
    """Draw the weights that a ticket is found in. Call it before or after masking.

    Biases are drawn too, since the score of a zero never gets a gradient. A ticket stores the seed
    in place of these tensors.

    Args:
        model: any module.
        seed: a non-negative integer.
        distribution: ``"signed_constant"``, ``"kaiming_normal"`` or ``"kaiming_uniform"``.
        density: the fraction that you expect to keep, which sets the scale. With an ``amount``,
            pass ``1 - amount``.
        include: which tensors to draw, as in :func:`double_score`.
        exclude: which tensors to leave alone.

    Returns:
        `model`.
    """
    if distribution not in DISTRIBUTIONS:
        raise ValueError(f"distribution must be one of {DISTRIBUTIONS}, got {distribution!r}")
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**64:
        raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, got {seed!r}")
    if not 0 < density <= 1:
        raise ValueError(f"density is the fraction kept and must lie in (0, 1], got {density!r}")
    chosen, _, _ = choose(model, include, exclude)
    for target in chosen:
        if target.site.beneath:
            raise ValueError(
                f"{target.name} has a parametrization; call init_weights before adding it"
            )
        if target.site.weight.is_meta:
            raise ValueError(f"{target.name} is on the meta device; call model.to_empty first")
    last_layer = targets_of(model)[-1].site.module
    for stream, target in enumerate(chosen):
        site = target.site
        # Kaiming's scale at density ½. A sparser mask picks aligned weights, so it needs less than
        # the square root that would keep the variance of a random one.
        scale = 2 / math.sqrt(fan_in(site)) * (2 * density) ** (-1 / 3)
        scale *= LAST_LAYER_GAIN if site.module is last_layer else 1
        kind = distribution
        if distribution == "signed_constant" and is_bias(site):
            # Equal biases would put every unit's kink in one of three places.
            kind, scale = "kaiming_uniform", scale / math.sqrt(3)
        recipe = Recipe(distribution=kind, seed=int(seed), stream=stream, scale=scale)
        with torch.no_grad():
            site.weight.copy_(draw(recipe, site.weight.shape))
        site.note(recipe=recipe)
    return model


def draw(recipe: Recipe, shape: torch.Size) -> Tensor:
    """The float32 tensor that `recipe` describes. Stored tickets need this to stay as it is.

    NumPy guarantees PCG64's raw stream. Every 16 bits of it pick one value from a table.
    """
    table = unit_values(recipe["distribution"]).astype(np.float32) * np.float32(recipe["scale"])
    generator = np.random.PCG64([recipe["seed"], recipe["stream"]])
    values = np.empty(shape.numel(), np.float32)
    for start in range(0, values.size, CHUNK):
        chunk = values[start : start + CHUNK]
        levels = generator.random_raw(-(-chunk.size // 4)).astype("<u8", copy=False).view("<u2")
        chunk[:] = table[levels[: chunk.size]]
    return torch.from_numpy(values).view(shape)


@functools.cache
def unit_values(distribution: str) -> np.ndarray[Any, Any]:
    """Evenly spaced quantiles of a distribution with variance 1. None is zero."""
    quantiles = (np.arange(LEVELS) + 0.5) / LEVELS
    if distribution == "signed_constant":
        return np.sign(quantiles - 0.5)
    if distribution == "kaiming_uniform":
        return (2 * quantiles - 1) * math.sqrt(3)
    # Platforms' logarithms differ far below the float32 rounding that follows.
    return np.array([statistics.NormalDist().inv_cdf(q) for q in quantiles.tolist()])
