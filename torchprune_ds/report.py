"""What is shown in a terminal or a notebook: tables and progress bars."""

import contextlib
import html
import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text
from torch import nn

from .pruning.export import current_masks
from .pruning.targets import targets_of
from .sharding import is_first_rank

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


def text_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table that reads well in a terminal and is valid Markdown. Cells stay plain text."""

    def cell(text: str) -> Text:
        escaped = (f"\\{c}" if c in "\\|<>[]*`" else c if c.isprintable() else " " for c in text)
        return Text("".join(escaped))

    columns = [Column(cell(h), justify="right" if i else "left") for i, h in enumerate(header)]
    table = Table(*columns, box=box.MARKDOWN, safe_box=False)
    for row in rows:
        table.add_row(*map(cell, row))
    output = io.StringIO()
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(table)
    return output.getvalue().strip()


class Bar:
    def __init__(self, progress: Progress, description: str, total: int | None) -> None:
        self.progress, self.task = progress, progress.add_task(description, total=total)

    def advance(self) -> None:
        self.progress.advance(self.task)

    def describe(self, description: str) -> None:
        self.progress.update(self.task, description=description)


@contextlib.contextmanager
def progress_bar(description: str, total: int | None, wanted: bool = True) -> Iterator[Bar]:
    """A bar on standard error. Logs and the other ranks of a distributed run get none."""
    console = Console(stderr=True)
    shown = wanted and (console.is_terminal or console.is_jupyter) and is_first_rank()
    text = TextColumn("{task.description}", markup=False)
    columns = text, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, refresh_per_second=2, redirect_stdout=False)
    with progress if shown else contextlib.nullcontext():
        yield Bar(progress, description, total)
