"""The paper's experiments. Each study takes a :class:`Setup` and returns a report."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

from ...console import progress_bar
from ..comparison import DENSITIES, Comparison
from ..runs import Report
from .ablation import ablation
from .landscape import landscape
from .planted import planted
from .sensitivity import sensitivity
from .setup import Setup


def _tickets(setup: Setup, weak: bool) -> Report:
    densities = (0.5,) if setup.quick else DENSITIES
    return Comparison(
        setup.mlp,
        setup.splits,
        setup.runs,
        setup.epochs,
        setup.seeds,
        densities,
        tune=not setup.quick,
    ).report(weak)


STUDIES: dict[str, Callable[[Setup], Report]] = {
    "strong": functools.partial(_tickets, weak=False),
    "weak": functools.partial(_tickets, weak=True),
    "sensitivity": sensitivity,
    "ablation": ablation,
    "landscape": landscape,
    "planted": planted,
}


def run_study(name: str, directory: str, data_dir: str, device: str, quick: bool) -> Report:
    """Run or resume a study, and write its JSON, table and figure to `directory`."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("the studies draw figures, so they need matplotlib (the plot extra)")
    with progress_bar(name, None) as bar:
        report = STUDIES[name](Setup(Path(directory), data_dir, device, quick, bar))
    report.save(directory, name)
    return report
