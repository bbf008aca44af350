"""How much each mask keeps, as a table."""

import html
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from ..console import text_table
from .export import current_masks
from .targets import targets_of

HEADER = ("tensor", "shape", "kept", "entries", "density")


@dataclass(frozen=True)
class Row:
    name: str
    shape: tuple[int, ...]
    kept: int
    entries: int

    @property
    def density(self) -> float:
        return self.kept / self.entries if self.entries else 1.0


@dataclass(frozen=True, repr=False)
class Summary:
    """One row for each masked tensor. Prints as a table, in notebooks too."""

    rows: tuple[Row, ...]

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

    def __repr__(self) -> str:
        return text_table(HEADER, self._cells())

    def _repr_html_(self) -> str:
        def row(cells: Iterable[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(c)}</{tag}>' for c in cells)}</tr>"

        return f"<table>{row(HEADER, 'th')}{''.join(row(c, 'td') for c in self._cells())}</table>"


def summary(model: nn.Module) -> Summary:
    """How much each mask keeps.

    Example:
        >>> import torchprune_ds as tds
        >>> print(summary(tds.edge_popup(nn.Linear(4, 2), amount=0.5)))
        | tensor | shape | kept | entries | density |
        |--------|-------|------|---------|---------|
        | weight |   2x4 |    4 |       8 |   0.500 |
        | bias   |     2 |    1 |       2 |   0.500 |
        | total  |       |    5 |      10 |   0.500 |
    """
    return Summary(
        tuple(
            Row(target.name, tuple(mask.shape), int(mask.count_nonzero()), mask.numel())
            for target, mask in current_masks(targets_of(model))
        )
    )
