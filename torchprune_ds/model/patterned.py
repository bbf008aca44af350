"""From the ``pattern`` that a user names to the one that fits a tensor's own axes."""

import re
from typing import Any

import torch

from ..patterns.base import Pattern
from ..patterns.blocks import Blocks
from ..patterns.entries import ENTRIES
from ..patterns.groups import Groups
from .axes import Axes, axes_of
from .targets import Target

PatternName = str | tuple[int, int] | None

# The time to select grows with a group's size.
MAX_GROUP = 256


def pattern_of(target: Target, pattern: PatternName) -> Pattern:
    if pattern is None:
        return ENTRIES
    return fitted_pattern(pattern, target.name, target.site.weight.shape, axes_of(target.site))


def fitted_pattern(pattern: PatternName, name: str, shape: torch.Size, axes: Axes) -> Pattern:
    if pattern is None:
        return ENTRIES
    keep, (outputs, inputs) = _parse(pattern)
    if len(shape) <= axes.depth:
        raise ValueError(f"{name} is not a matrix, so it cannot take the pattern {pattern!r}")
    counts = shape[axes.output], shape[axes.input] // axes.groups
    for side, count, label in zip((outputs, inputs), counts, ("outputs", "inputs"), strict=True):
        if count % side:
            raise ValueError(
                f"{name} has {count} {label}, and the pattern {pattern!r} needs a multiple of "
                f"{side}; leave the tensor out with exclude="
            )
    if keep is not None:
        return Groups(keep, inputs, axes.input)
    sides = (outputs, inputs) if axes.output < axes.input else (inputs, outputs)
    return Blocks(min(axes.output, axes.input), sides)


def _parse(pattern: Any) -> tuple[int | None, tuple[int, int]]:
    """How many entries of each tile are kept, or None if it goes as one; and the tile's shape."""
    if isinstance(pattern, str) and (match := re.fullmatch(r"(\d{1,9}):(\d{1,9})", pattern)):
        keep, size = map(int, match.groups())
        if not 0 < keep < size <= MAX_GROUP:
            raise ValueError(f"N:M keeps N of M, with 0 < N < M ≤ {MAX_GROUP}; got {pattern!r}")
        return keep, (1, size)
    if pattern == "channels":
        raise ValueError("channels span several layers; pass the model to double_score or compress")
    is_pair = isinstance(pattern, tuple | list) and len(pattern) == 2
    if is_pair and all(type(side) is int and side > 0 for side in pattern):
        return None, (pattern[0], pattern[1])
    raise ValueError(
        f'pattern must be None, "N:M", (outputs, inputs) or "channels"; got {pattern!r}'
    )
