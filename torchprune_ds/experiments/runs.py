"""What every study shares: runs that survive an interruption, and the report."""

import hashlib
import json
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..console import Bar, text_table
from ..files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Runs:
    """Finished runs, one JSON file each, named by everything that determines the result."""

    def __init__(self, directory: Path, context: Any, bar: Bar | None = None) -> None:
        self.directory, self.context, self.bar = directory / "runs", context, bar
        self.directory.mkdir(parents=True, exist_ok=True)

    def path(self, settings: dict[str, Any], suffix: str) -> Path:
        text = json.dumps([self.context, settings], sort_keys=True)
        return self.directory / (hashlib.sha256(text.encode()).hexdigest()[:20] + suffix)

    def get(self, run: Callable[..., Any], **settings: Any) -> Any:
        """The result of ``run(**settings)``, from disk if it has been computed before."""
        named = {"run": run.__name__, **settings}
        path = self.path(named, ".json")
        if self.bar is not None:
            self.bar.describe(" ".join(map(str, named.values())))
        if not path.exists():
            # A run must not depend on which others came before it in this process.
            with torch.random.fork_rng():
                torch.manual_seed(settings.get("seed", 0))
                result = run(**settings)
            write_atomically(path, json.dumps({"settings": named, "result": result}))
        if self.bar is not None:
            self.bar.advance()
        return json.loads(path.read_bytes())["result"]


@dataclass
class Report:
    """A study's numbers, its table and its figure."""

    data: Any
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    figure: "Figure"

    def __str__(self) -> str:
        return text_table(self.header, self.rows)

    def save(self, directory: str | Path, name: str) -> None:
        """Write ``name.json``, ``name.md`` and ``name.png``."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(directory, f"{name}.json"), json.dumps(self.data, indent=1))
        write_atomically(Path(directory, f"{name}.md"), f"{self}\n")
        self.figure.savefig(Path(directory, f"{name}.png"), dpi=110)


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def mean_and_spread(values: Sequence[float], style: str = ".2f") -> str:
    """The mean and the standard deviation over seeds."""
    return f"{statistics.fmean(values):{style}} ± {spread(values):{style}}"


def plot_series(axes: Any, series: dict[float, list[float]], label: str) -> None:
    means = [statistics.fmean(values) for values in series.values()]
    errors = [spread(values) for values in series.values()]
    axes.errorbar(list(series), means, errors, marker="o", markersize=3, capsize=2, label=label)
