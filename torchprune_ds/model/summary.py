"""How much each mask keeps, as a table."""

import html
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from ..console import text_table
from ..sharding import gathered
from .export import current_masks
from .selectors import usual_targets
from .targets import Target, is_readable, targets_of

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
    """One row for each tensor. Prints as a table, in notebooks too."""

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
    return Summary(rows or tuple(_row(target, None) for target in usual_targets(model, targets)))


def _row(target: Target, mask: Tensor | None) -> Row:
    weight = gathered(target.site.weight.detach())
    if is_readable(weight):
        mask = weight != 0 if mask is None else mask & (weight != 0)
    kept = weight.numel() if mask is None else int(mask.count_nonzero())
    return Row(target.name, tuple(weight.shape), kept, weight.numel())
