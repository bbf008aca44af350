"""A label for each position along an axis. Labels that are joined stay or go together."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[Any]


class Value(NamedTuple):
    """What is known of a tensor in the graph."""

    shape: tuple[int, ...]
    # None for an axis whose size no parameter decides.
    axes: tuple[Ids | None, ...]
    # The parameter of which this is a mere view, if it is one.
    parameter: str | None = None


class Labels:
    def __init__(self) -> None:
        self.count = 0
        self._joins: list[Ids] = [np.empty((2, 0), np.int64)]
        self._pins: list[tuple[Ids, str]] = []

    def fresh(self, size: int) -> Ids:
        self.count += size
        return np.arange(self.count - size, self.count)

    def pin(self, reason: str, *axes: Ids | None) -> None:
        """These positions must all stay."""
        self._pins += [(ids, reason) for ids in axes if ids is not None]

    def join(self, reason: str, *axes: Ids | None) -> Ids | None:
        """Axes of one size go position by position. One without labels pins the others."""
        known = [ids for ids in axes if ids is not None]
        if len(known) < len(axes):
            self.pin(reason, *known)
        self._joins += [np.stack([known[0], ids]) for ids in known[1:] if ids is not known[0]]
        return known[0] if known else None

    def join_rows(self, rows: Ids) -> Ids:
        """Make one unit of each row, and return a label for each."""
        firsts = np.broadcast_to(rows[:, :1], rows.shape)
        self._joins.append(np.stack([firsts.ravel(), rows.ravel()]))
        return rows[:, 0]

    def resolve(self) -> tuple[Ids, Ids, list[str]]:
        """Each label's least relative; by that, the first pin's place or -1; and the reasons."""
        roots, pairs = np.arange(self.count), np.concatenate(self._joins, 1)
        while (apart := roots[pairs[0]] != roots[pairs[1]]).any():
            pairs = pairs[:, apart]
            np.minimum.at(roots, roots[pairs].max(0), roots[pairs].min(0))
            while (roots[roots] != roots).any():
                roots = roots[roots]
        pins = np.full(self.count, -1)
        for place, (ids, _) in reversed(list(enumerate(self._pins))):
            pins[roots[ids]] = place
        return roots, pins, [reason for _, reason in self._pins]
