"""From a trace to units: their groups, their slices, and what each group costs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..patterns.channels import Cost, Group
from .context import OUTPUT, Record
from .labels import Ids


class Slice(NamedTuple):
    """One axis of one stored tensor."""

    name: str
    axis: int
    # The unit of each position, or -1 where it has none.
    units: Tensor
    # Whether it is the input axis of a matrix.
    reads: bool


def flags_at(kept: Tensor, units: Tensor) -> Tensor:
    """The value of each position's unit. A position without one gets a 1."""
    return nn.functional.pad(kept, (0, 1), value=1)[units]


@dataclass
class Layout:
    """The units are numbered group after group."""

    record: Record
    groups: list[Group]
    # For each label, its unit or -1.
    unit_of: Ids
    # What cannot shrink, by name, with the reason.
    whole: dict[str, str]

    @classmethod
    def of(cls, record: Record) -> "Layout":
        roots, pins, reasons = record.labels.resolve()
        # Units are interchangeable if they have as many positions on each axis as one another.
        signatures, generator = np.zeros(len(roots), np.uint64), np.random.default_rng(0)
        axes = [ids for value in record.stored.values() for ids in value.axes if ids is not None]
        for ids in axes + record.pieces:
            np.add.at(signatures, roots[ids], generator.integers(2**63, dtype=np.uint64))

        def among(lists: Iterable[Ids]) -> Ids:
            flags = np.zeros(len(roots), bool)
            for ids in lists:
                flags[roots[ids]] = True
            return flags

        # The model's outputs are no news.
        is_listed = np.isin(pins, [i for i, reason in enumerate(reasons) if reason != OUTPUT])
        waiting, is_head = among(ids for _, ids in record.readers) | is_listed, among(record.heads)
        layout, unit_of, count = cls(record, [], roots, {}), np.full(len(roots), -1), 0
        for writer, ids in record.writers:
            own, name = np.unique(roots[ids]), writer.removesuffix(".weight")
            while len(own := own[waiting[own]]):
                is_free = pins[own[0]] < 0
                members = own[
                    (signatures[own] == signatures[own[0]]) & ((pins[own] < 0) == is_free)
                ]
                waiting[members] = False
                if not is_free or len(members) == 1:
                    reason = "they form one unit" if is_free else reasons[pins[own[0]]]
                    layout.whole.setdefault(name, reason)
                    continue
                kind = "heads" if is_head[members[0]] else "channels"
                twins = sum(group.name.partition(" ")[0] == name for group in layout.groups)
                label = f"{name} (part {twins + 1})" if twins else name
                layout.groups.append(Group(label, kind, len(members)))
                unit_of[members], count = count + np.arange(len(members)), count + len(members)
        layout.unit_of = unit_of[roots]
        return layout

    @property
    def group_of(self) -> Ids:
        """For each unit; and -1 at the end, for the unit -1."""
        places = np.repeat(np.arange(len(self.groups)), [group.size for group in self.groups])
        return np.append(places, -1)

    def without(self, reasons: Mapping[int, str]) -> "Layout":
        """Leave the groups at these places whole."""
        stays = ~np.isin(self.group_of, [-1, *reasons])
        renumbered = np.where(stays, stays.cumsum() - 1, -1)
        groups = [group for place, group in enumerate(self.groups) if place not in reasons]
        whole = self.whole | {self.groups[place].name: reasons[place] for place in sorted(reasons)}
        return Layout(self.record, groups, renumbered[self.unit_of], whole)

    def units_at(self, ids: Ids) -> Tensor:
        return torch.from_numpy(self.unit_of[ids])

    def slices(self) -> list[Slice]:
        read = {int(ids[0]) for _, ids in self.record.readers}
        return [
            Slice(name, axis, self.units_at(ids), int(ids[0]) in read)
            for name, value in self.record.stored.items()
            for axis, ids in enumerate(value.axes)
            if ids is not None and self.unit_of[ids].max() >= 0
        ]

    def cost(self, terms: Iterable[tuple[int, Iterable[Ids | None]]]) -> Cost:
        """Each term is a count, and the axes to whose sizes it is proportional."""
        group_of, count = self.group_of, len(self.groups)

        def shares(ids: Ids) -> Ids:
            places = group_of[self.unit_of[ids]]
            return np.bincount(places[places >= 0], minlength=count) / len(ids)

        return Cost(
            self.groups,
            [(size, [shares(ids) for ids in axes if ids is not None]) for size, axes in terms],
        )
