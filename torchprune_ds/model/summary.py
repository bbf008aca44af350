"""How much each mask keeps, as a table."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._compat import unwrap
from ..console import text_table
from ..masking.channels import ChannelScores
from ..sharding import gathered
from .export import current_masks
from .selectors import usual_targets
from .targets import Site, Target, is_readable, targets_of

HEADER = ("tensor", "shape", "kept", "entries", "density")

# A header, and the rows.
Table = tuple[Sequence[str], Sequence[Sequence[str]]]


@dataclass(frozen=True)
class Row:
    name: str
    shape: tuple[int, ...]
    kept: int
    entries: int

    @property
    def density(self) -> float:
        return self.kept / self.entries if self.entries else 1.0


class Width(NamedTuple):
    # The first layer that writes the group.
    name: str
    # "channels" or "heads".
    kind: str
    kept: int
    size: int


@dataclass(frozen=True)
class Widths:
    """What ``pattern="channels"`` keeps. The counts are of the whole model, before and after."""

    rows: tuple[Width, ...]
    parameters: tuple[int, int]
    # On the example that the model was traced with.
    multiply_adds: tuple[int, int]
    # What cannot shrink, by name, with the reason.
    whole: dict[str, str]

    @classmethod
    def of(cls, facts: dict[str, Any]) -> "Widths":
        rest = {key: value for key, value in facts.items() if key != "rows"}
        return cls(tuple(Width(*row) for row in facts["rows"]), **rest)

    def tables(self) -> list[Table]:
        counts = [(row.name, row.kind, row.size, row.kept) for row in self.rows]
        counts += [("total", "parameters", *self.parameters)]
        counts += [("total", "multiply-adds", *self.multiply_adds)]
        cells = [(*labels, f"{a:,}", f"{b:,}", f"{b / max(a, 1):.3f}") for *labels, a, b in counts]
        tables: list[Table] = [(("group", "unit", "before", "after", "kept"), cells)]
        return tables + [(("left whole", "reason"), list(self.whole.items()))] * bool(self.whole)


@dataclass(frozen=True, repr=False)
class Summary:
    """One row for each tensor. It prints them, or any `widths`, as a table; in notebooks too."""

    rows: tuple[Row, ...]
    widths: Widths | None = None

    @property
    def total(self) -> Row:
        return Row("total", (), sum(r.kept for r in self.rows), sum(r.entries for r in self.rows))

    @property
    def density(self) -> float:
        return self.total.density

    @property
    def densities(self) -> dict[str, float]:
        return {row.name: row.density for row in self.rows}

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (
                r.name,
                "x".join(map(str, r.shape)),
                f"{r.kept:,}",
                f"{r.entries:,}",
                f"{r.density:.3f}",
            )
            for r in (*self.rows, self.total)
        ]

    def _tables(self) -> list[Table]:
        return [(HEADER, self._cells())] if self.widths is None else self.widths.tables()

    def __repr__(self) -> str:
        return "\n\n".join(text_table(*table) for table in self._tables())

    def _repr_html_(self) -> str:
        def row(cells: Iterable[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(c)}</{tag}>' for c in cells)}</tr>"

        return "".join(
            f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"
            for header, rows in self._tables()
        )


def summary(model: nn.Module) -> Summary:
    """How many entries of each masked tensor are kept and are not zero.

    A model without masks shows the tensors that :func:`double_score` would mask.

    Example:
        >>> import torchprune_ds as tds
        >>> print(summary(tds.edge_popup(nn.Linear(4, 2), amount=0.5)))
        | tensor | shape | kept | entries | density |
        |--------|-------|------|---------|---------|
        | weight |   2x4 |    4 |       8 |   0.500 |
        | bias   |     2 |    1 |       2 |   0.500 |
        | total  |       |    5 |      10 |   0.500 |
    """
    targets = targets_of(model)
    rows = tuple(_row(target, mask) for target, mask in current_masks(targets))
    widths = _widths(model, [row.name for row in rows])
    rows = rows or tuple(_row(target, None) for target in usual_targets(model, targets))
    return Summary(rows, widths)


def _widths(model: nn.Module, masked: list[str]) -> Widths | None:
    for module in model.modules():
        if isinstance(module, ChannelScores):
            return Widths.of(module.channels.describe(module.kept_units()))
    # The note is out of date once other tensors are masked than when it was made.
    facts, names = Site(unwrap(model), "").notes.get("widths", (None, None))
    return Widths.of(facts) if names == masked else None


def _row(target: Target, mask: Tensor | None) -> Row:
    weight = gathered(target.site.weight.detach())
    if is_readable(weight):
        mask = weight != 0 if mask is None else mask & (weight != 0)
    kept = weight.numel() if mask is None else int(mask.count_nonzero())
    return Row(target.name, tuple(weight.shape), kept, weight.numel())
