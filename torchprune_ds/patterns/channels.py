"""Channels and heads as units: what their widths cost, and which of them a budget keeps."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .amounts import Amount, kept_count
from .selection import selected

CostName = Literal["parameters", "flops"]
Array = NDArray[Any]

NOUNS = {"parameters": "parameters", "flops": "multiply-adds"}
# A budget counts as spent once no more than this share of it is left.
SLACK = 1e-3


@dataclass(frozen=True)
class Group:
    """Units that are alike, such as a layer's output channels with all that is coupled to them."""

    name: str
    kind: str
    size: int
    # How many of its units it may keep, in rising order.
    widths: tuple[int, ...] = ()
    # The groups of one family keep the same number.
    family: int = 0


class Cost:
    """A sum of terms, each a count times the fractions that remain of its axes."""

    def __init__(self, groups: Sequence[Group], terms: Sequence[tuple[int, list[Array]]]) -> None:
        """An axis is given as the share that each group has of it."""
        self.sizes = np.array([group.size for group in groups])
        self.counts = np.array([count for count, _ in terms], float)
        # A first row of zeros gives each term at least one factor.
        rows = [[np.zeros(len(groups)), *filter(np.any, axes)] for _, axes in terms]
        self.starts = np.cumsum([0, *map(len, rows)])[:-1]
        self.shares = np.array([row for term in rows for row in term]).reshape(-1, len(groups))
        self.total = int(self.counts.sum())

    def __call__(self, widths: Array) -> int:
        remaining = 1 - self.shares @ (1 - widths / self.sizes)
        return round(self.counts @ np.multiply.reduceat(remaining, self.starts))

    def of_one_unit(self) -> Array:
        """For each group, what the dense model would save."""
        return (self.counts @ np.add.reduceat(self.shares, self.starts)) / self.sizes


@dataclass
class Channels:
    groups: list[Group]
    # What cannot shrink, by name, with the reason.
    whole: dict[str, str]
    # Of the whole model.
    costs: dict[str, Cost]
    # The part of each of which an amount is a fraction.
    counted: dict[str, int]

    @property
    def sizes(self) -> list[int]:
        return [group.size for group in self.groups]

    def budget_for(self, amount: Amount, cost: CostName) -> int:
        """What the whole model may cost."""
        counted, total = self.counted[cost], self.costs[cost].total
        budget = total - counted + kept_count(amount, counted)
        least = self.costs[cost](np.array([group.widths[0] for group in self.groups]))
        if budget < least:
            example = next((f"; {n} stays whole: {why}" for n, why in self.whole.items()), "")
            raise ValueError(
                f"amount={amount} is out of reach: no more than {(total - least) / counted:.1%} of "
                f"the {NOUNS[cost]} can go{example}"
            )
        return budget

    def within(self, scores: Tensor, budget: int, cost: CostName) -> Tensor:
        """The units of the largest scores that fit in `budget`. Each group keeps some."""
        orders, ranked = self._ranked(scores)
        families, member_of = np.unique(
            [group.family for group in self.groups], return_inverse=True
        )
        # A family widens by steps. Each is worth the mean score of the units that it adds.
        owners, gains, worths = [], [], []
        for family in range(len(families)):
            members = np.flatnonzero(member_of == family)
            allowed = np.array(self.groups[members[0]].widths)
            sums = np.add.reduceat(np.mean([ranked[i] for i in members], 0), allowed[:-1])
            owners.append(np.full(len(allowed) - 1, family))
            gains.append(np.diff(allowed))
            # Rounding must not put a later step before an earlier one.
            worths.append(np.minimum.accumulate(sums / gains[-1]))
        order = np.argsort(-np.concatenate(worths), kind="stable")
        owner, gain = np.concatenate(owners)[order], np.concatenate(gains)[order]
        widths, price = np.array([group.widths[0] for group in self.groups]), self.costs[cost]

        def after(steps: int) -> Array:
            added = np.bincount(owner[:steps], gain[:steps], len(families)).astype(int)
            return widths + added[member_of]

        while len(owner):
            taken = bisect.bisect_right(
                range(1, len(owner) + 1), budget, key=lambda n: price(after(n))
            )
            widths = after(taken)
            if taken == len(owner) or price(widths) >= (1 - SLACK) * budget:
                break
            # That family's next step is too dear, but cheaper ones may still fit.
            others = taken + np.flatnonzero(owner[taken:] != owner[taken])
            owner, gain = owner[others], gain[others]
        return _first(orders, widths)

    def against(self, scores: Tensor, competitors: Tensor) -> Tensor:
        """Each group keeps as many units as H(S, T) does, or the nearest number that it may."""
        pairs = zip(scores.split(self.sizes), competitors.split(self.sizes), strict=True)
        counts = np.array([int(selected(s, t, len(s)).sum()) for s, t in pairs])
        families, widths = np.array([group.family for group in self.groups]), []
        for group in self.groups:
            gaps = np.abs(np.array(group.widths) - counts[families == group.family].mean())
            widths.append(group.widths[gaps.argmin()])
        return _first(self._ranked(scores)[0], np.array(widths))

    def _ranked(self, scores: Tensor) -> tuple[list[Array], list[Array]]:
        sizes = [part.numpy() for part in scores.abs().double().split(self.sizes)]
        orders = [np.argsort(-part, kind="stable") for part in sizes]
        return orders, [part[order] for part, order in zip(sizes, orders, strict=True)]

    def describe(self, kept: Tensor) -> dict[str, Any]:
        """For ``summary``, in built-in types."""
        widths = np.array([int(part.sum()) for part in kept.split(self.sizes)])
        rows = zip(self.groups, widths.tolist(), strict=True)
        return {
            "rows": tuple((group.name, group.kind, width, group.size) for group, width in rows),
            "parameters": (self.costs["parameters"].total, self.costs["parameters"](widths)),
            "multiply_adds": (self.costs["flops"].total, self.costs["flops"](widths)),
            "whole": dict(self.whole),
        }


def _first(orders: list[Array], widths: Array) -> Tensor:
    flags = [np.zeros(len(order), bool) for order in orders]
    for own, order, width in zip(flags, orders, widths, strict=True):
        own[order[:width]] = True
    return torch.from_numpy(np.concatenate(flags))
