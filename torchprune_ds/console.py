"""What is shown in a terminal or a notebook: tables and progress bars."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from .sharding import is_first_rank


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

    def advance(self, steps: int = 1) -> None:
        self.progress.advance(self.task, steps)

    def resize(self, total: int) -> None:
        self.progress.update(self.task, total=total)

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
