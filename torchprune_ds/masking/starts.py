"""Where scores start. Every tensor uses one scale, so that any two can compete."""

import math
import numbers
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..devices import float64_device
from ..patterns.selection import check_finite, global_top_k_masks, scores_for_mask, top_k_mask

Start = Literal["random", "dense"] | Tensor

# Competitors lie within SPREAD of THRESHOLD, and fresh scores within BAND of it. That is far from
# zero, because |S| bounces off zero and would drift upward, taking the density with it.
THRESHOLD = 0.03
SPREAD = 0.002
BAND = 0.003
# From one ranking of magnitudes, no tensor starts below this fraction of the overall density.
FLOOR = 0.1
# In BANDs, what a factor of e in magnitude is worth. It matches the slope of a quantile.
LOG_SCALE = 0.4


def generator_for(seed: int | torch.Generator | None) -> torch.Generator | None:
    """None stands for torch's global generator."""
    if seed is None or isinstance(seed, torch.Generator):
        return seed
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an int, got {seed!r}")
    return torch.Generator().manual_seed(int(seed))


def around_threshold(width: float) -> tuple[float, float]:
    return THRESHOLD - width, THRESHOLD + width


def _uniform(like: Tensor, width: float, generator: torch.Generator | None) -> Tensor:
    # Drawn on the CPU in flat order, so that a seed means the same on any device and layout.
    values = torch.empty(like.shape, dtype=torch.float32, device="meta" if like.is_meta else "cpu")
    return values.uniform_(*around_threshold(width), generator=generator)


def laid_out_like(weight: Tensor, values: Tensor) -> Tensor:
    return torch.empty_like(weight, dtype=torch.float32).copy_(values)


def default_competitors(weight: Tensor) -> Tensor:
    """Uniform draws that depend on the size alone, so that no checkpoint has to hold them.

    Only their sorted order matters to a mask. Stored checkpoints need these to stay as they are,
    and NumPy guarantees PCG64's raw stream.
    """
    if weight.is_meta:
        return torch.empty_like(weight, dtype=torch.float32)
    size, (low, high) = weight.numel(), around_threshold(SPREAD)
    words = np.random.PCG64(size).random_raw(-(-size // 2)).astype("<u8", copy=False).view("<u4")
    values = words[:size].astype(np.float32) * np.float32((high - low) / 2**32) + np.float32(low)
    return laid_out_like(weight, torch.from_numpy(values).view(weight.shape))


def draw_scores(
    weight: Tensor, start: Start, competitors: Tensor | None, generator: torch.Generator | None
) -> Tensor:
    """Scores that give the mask `start`, or as much of it as an amount allows."""
    if isinstance(start, str) and start not in ("random", "dense"):
        raise ValueError(f'start must be "random", "dense" or masks, got {start!r}')
    if weight.is_meta or weight.numel() == 0 or (isinstance(start, str) and start == "random"):
        return laid_out_like(weight, _uniform(weight, BAND, generator))
    mask = start if isinstance(start, Tensor) else torch.ones_like(weight, dtype=torch.bool)
    if competitors is None:
        order = _magnitude_ranks(weight, generator)
        return laid_out_like(weight, THRESHOLD + BAND * torch.where(mask, 0.1 + order, order - 1.1))
    scores, _ = scores_for_mask(mask, competitors, margin=0.1 * BAND / THRESHOLD)
    # Raising a kept score changes no entry. A large weight must be far harder to drop than a small
    # one: its gradient is larger too, and a transformer does not survive losing its outliers.
    squares = weight.detach().float().square().nan_to_num_(0, 0, 0)
    lead = squares / squares.mean().clamp(min=1e-30)
    moved = scores * (1 + BAND / THRESHOLD * torch.where(mask, lead, -0.5))
    moved.clamp_(max=torch.finfo(torch.float32).max)
    return laid_out_like(weight, moved)


def _magnitude_ranks(weight: Tensor, generator: torch.Generator | None) -> Tensor:
    """Each entry's quantile in its own tensor, with ties broken at random.

    Raw magnitudes would not do: a global budget would empty the layer with the smallest scale.
    """
    size = weight.numel()
    shuffle = torch.randperm(size, generator=generator, device="cpu").to(weight.device)
    order = shuffle[weight.detach().reshape(-1)[shuffle].abs().argsort(stable=True)]
    quantiles = torch.linspace(0.5 / size, 1 - 0.5 / size, size, device=weight.device)
    return torch.empty_like(quantiles).scatter_(0, order, quantiles).view(weight.shape)


def scores_by_magnitude(weights: Sequence[Tensor], keep: int) -> list[Tensor]:
    """Scores that keep the largest of all the weights, once each tensor has had its floor."""
    density = keep / max(sum(weight.numel() for weight in weights), 1)
    ranked = {}
    for place, weight in enumerate(weights):
        sizes = weight.detach().abs().float()
        floor = top_k_mask(sizes, math.ceil(FLOOR * density * sizes.numel()))
        ranked[place] = sizes.masked_fill_(floor, torch.finfo(sizes.dtype).max)
    masks = global_top_k_masks(ranked, keep).values()
    dropped = (
        float(s[~m].max()) for s, m in zip(ranked.values(), masks, strict=True) if not m.all()
    )
    threshold = max(dropped, default=0.0) or torch.finfo(torch.float32).tiny
    scores = []
    for weight, mask in zip(weights, masks, strict=True):
        leads = (weight.detach().abs().float() / threshold).log_().clamp_(-20, 20) * LOG_SCALE
        # The margin keeps the mask exact where rounding would tie two scores.
        leads = torch.where(mask, leads.clamp(min=1e-3), leads.clamp(max=-1e-3))
        scores.append(THRESHOLD + BAND * leads)
    return scores


def scores_in_order(importance: Sequence[Tensor]) -> list[Tensor]:
    """Magnitudes brought near the threshold. The factor, a power of two, preserves every order."""
    for tensor in importance:
        check_finite("importance_scores", tensor)
    sizes = [tensor.detach().abs() for tensor in importance]
    total = sum(float(tensor.to(float64_device(tensor)).double().sum()) for tensor in sizes)
    mean = total / max(sum(tensor.numel() for tensor in sizes), 1)
    factor = 2.0 ** round(math.log2(THRESHOLD / mean)) if mean else 1.0
    return [(tensor.to(float64_device(tensor)).double() * factor).float() for tensor in sizes]
