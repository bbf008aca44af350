"""Finding the layers that were drawn at random in a model that is otherwise trained.

No checkpoint holds such a layer, and building the model again draws another.
"""

import math

import torch
from torch import Tensor, nn

from .axes import is_bias
from .baked import unbaked
from .targets import Target, is_readable

# In standard deviations of each statistic.
TOLERANCE = 5
POWER_STEPS = 20
# A uniform distribution's is 1.8, and that of a normal one cut at two deviations is 2.4.
UNIFORM_KURTOSIS = 2.1


def fresh_layers(targets: list[Target]) -> set[nn.Module] | None:
    """The modules whose matrices look like noise, or None if most of the model does."""
    matrices = [target.site for target in targets if not is_bias(target.site)]
    fresh = [site for site in matrices if looks_drawn(unbaked(site))]
    entries = [sum(site.weight.numel() for site in sites) for sites in (fresh, matrices)]
    if 2 * len(fresh) >= len(matrices) and 2 * entries[0] >= entries[1]:
        return None
    return {site.module for site in fresh}


def looks_drawn(weight: Tensor) -> bool:
    """Training gives a matrix heavy tails or a strong direction, and an initialiser neither."""
    if not (is_readable(weight) and weight.is_floating_point() and weight.any()):
        return False
    matrix = weight.flatten(1).float()
    size = matrix.norm() / math.sqrt(matrix.numel())
    matrix = matrix / size
    kurtosis = float(matrix.square().square_().mean())
    if kurtosis > 3 + TOLERANCE * math.sqrt(24 / matrix.numel()):
        return False
    if kurtosis < UNIFORM_KURTOSIS and not _has_a_usual_bound(weight):
        return False
    # The largest singular value of noise lies at the edge of the Marchenko-Pastur law.
    direction = matrix[0]
    for _ in range(POWER_STEPS):
        direction = nn.functional.normalize(matrix @ direction @ matrix, dim=0)
    return float((matrix @ direction).norm()) <= sum(map(math.sqrt, matrix.shape)) + 1


def _has_a_usual_bound(weight: Tensor) -> bool:
    """Whether the largest entry lies just under the bound of a uniform initialiser."""
    fan_in, fan_out = weight[0].numel(), weight[:, 0].numel()
    squares = 1 / fan_in, 3 / fan_in, 6 / fan_in, 6 / fan_out, 6 / (fan_in + fan_out)
    largest, rounding = float(weight.abs().max()), torch.finfo(weight.dtype).eps
    gap = TOLERANCE**2 / weight.numel() + rounding
    return any(1 - gap <= largest / math.sqrt(square) <= 1 + rounding for square in squares)
