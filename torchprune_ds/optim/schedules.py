"""How rates change over training."""

import math

WARMUP = 0.1


def cosine_decay(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * min(progress, 1))) / 2


def rate_factor(step: int, total: int | None, for_scores: bool) -> float:
    """Linear warm-up times a decay to zero. The rate is constant until `total` is known."""
    if total is None:
        return 1.0
    progress = min(step / total, 1)
    # A mask needs longer than weights do to stop flipping.
    decay = (1 - progress) ** 2 if for_scores else cosine_decay(progress)
    return min((step + 1) / (WARMUP * total), 1) * decay
