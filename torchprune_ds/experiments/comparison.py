"""All ten methods and the dense network on one task, as strong and as weak tickets."""

import hashlib
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ..console import progress_bar
from ..files import replacing
from ..model.fingerprints import bytes_of
from ..model.weights import init_weights
from ..optim.optimizer import WEIGHT_LR, score_lr
from ..training.batches import LossFn, map_tensors
from ..training.evaluation import evaluate
from ..training.loop import fit, planned_steps
from .data import Splits
from .registry import METHODS, find_masks, strong_ticket, trains, weak_ticket
from .runs import Report, Runs, mean_and_spread, new_figure, spread

DENSITIES = (0.05, 0.2, 0.5, 0.8)
# Every method may choose among the same weights and the same multiples of its default rate.
INITS = ("signed_constant", "kaiming_normal", "own")
RATE_FACTORS = (1.0, 0.3, 3.0)
COLUMNS = ("at density 0.5", "at the density found", "at its best density")


class Comparison:
    """Tunes on the validation split with the first seed, and reports the test split with all."""

    def __init__(
        self,
        make_model: Callable[[], nn.Module],
        splits: Callable[[int], Splits],
        runs: Runs,
        epochs: int,
        seeds: Sequence[int],
        densities: Sequence[float] = DENSITIES,
        loss_fn: LossFn | None = None,
        tune: bool = True,
    ) -> None:
        self.make_model, self.splits, self.runs = make_model, splits, runs
        self.seeds, self.densities, self.loss_fn = seeds, densities, loss_fn
        self.fit_options: Any = {"epochs": epochs, "progress": False}
        self.inits = INITS if tune else INITS[:1]
        self.factors = RATE_FACTORS if tune else RATE_FACTORS[:1]

    # Single runs.

    def _model(self, init: str, density: float | None, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        model = self.make_model()
        scale: Any = {} if density is None else {"density": density}
        return model if init == "own" else init_weights(model, seed, distribution=init, **scale)

    def _judge(self, model: nn.Module, data: Splits) -> dict[str, Any]:
        """Accuracy in percent where there are classes, and otherwise the loss."""
        held_out, test = (evaluate(model, d, self.loss_fn) for d in (data.validation, data.test))
        if held_out.accuracy is None or test.accuracy is None:
            return {"merit": -held_out.loss, "test": test.loss, "metric": "loss"}
        return {"merit": held_out.accuracy, "test": 100 * test.accuracy, "metric": "accuracy (%)"}

    def dense(self, init: str, factor: float, seed: int) -> dict[str, Any]:
        model, data = self._model(init, 1.0, seed), self.splits(seed)
        fit(model, data.train, loss_fn=self.loss_fn, lr=factor * WEIGHT_LR, **self.fit_options)
        return self._judge(model, data)

    def strong(self, **settings: Any) -> dict[str, Any]:
        method, density, seed = settings["method"], settings["density"], settings["seed"]
        model, data = self._model(settings["init"], density, seed), self.splits(seed)
        if method in ("double_score", "edge_popup"):
            usual = score_lr(planned_steps(data.train, self.fit_options["epochs"]))
            options = {"lr": settings["factor"] * usual, **self.fit_options}
        else:
            options = {"weight_lr": settings["factor"] * WEIGHT_LR, **self.fit_options}
        amount = None if density is None else 1.0 - density
        masks = find_masks(method, model, data.train, self.loss_fn, amount, seed, **options)
        with replacing(self.runs.path(settings, ".safetensors")) as file:
            safetensors.torch.save_file({name: m.contiguous() for name, m in masks.items()}, file)
        kept = sum(int(m.sum()) for m in masks.values()) / sum(m.numel() for m in masks.values())
        return self._judge(strong_ticket(model, masks, data.train), data) | {"density": kept}

    def weak(self, weak_factor: float, **settings: Any) -> dict[str, Any]:
        seed, kept = settings["seed"], self.runs.get(self.strong, **settings)["density"]
        model, data = self._model(settings["init"], settings["density"], seed), self.splits(seed)
        masks = safetensors.torch.load_file(self.runs.path(settings, ".safetensors"))
        options = {"lr": weak_factor * WEIGHT_LR, "loss_fn": self.loss_fn, **self.fit_options}
        return self._judge(weak_ticket(model, masks, data.train, **options), data) | {
            "density": kept
        }

    # Choices, made on the validation split.

    def _best(self, run: Any, fixed: dict[str, Any], **grid: Sequence[Any]) -> dict[str, Any]:
        points = [dict(zip(grid, p, strict=True)) for p in itertools.product(*grid.values())]
        results = [self.runs.get(run, **fixed, **point, seed=self.seeds[0]) for point in points]
        return fixed | points[max(range(len(points)), key=lambda i: results[i]["merit"])]

    def _over_seeds(self, run: Any, settings: dict[str, Any]) -> dict[str, Any]:
        results = [self.runs.get(run, **settings, seed=seed) for seed in self.seeds]
        return {
            "settings": settings,
            "metric": results[0]["metric"],
            "test": [result["test"] for result in results],
            "density": statistics.fmean(result.get("density", 1.0) for result in results),
        }

    def _tuned(self, method: str) -> dict[str, Any]:
        factors = self.factors if trains(method) else self.factors[:1]
        fixed = {"method": method, "density": None if method == "double_score" else 0.5}
        return self._best(self.strong, fixed, init=self.inits, factor=factors)

    def _cells(self, method: str, found: float, weak: bool) -> list[dict[str, Any]]:
        tuned, run = self._tuned(method), self.weak if weak else self.strong
        own = tuned["density"]
        if weak:
            tuned = self._best(self.weak, tuned, weak_factor=self.factors)
        fixed = {key: value for key, value in tuned.items() if key != "density"}
        best = self._best(run, fixed, density=[*dict.fromkeys([own, *self.densities])])
        densities = 0.5, None if own is None else found, best["density"]
        return [self._over_seeds(run, tuned | {"density": density}) for density in densities]

    def report(self, weak: bool = False, methods: Iterable[str] = METHODS) -> Report:
        if unknown := [name for name in methods if name not in METHODS]:
            raise ValueError(f"unknown method {unknown[0]!r}; choose from {', '.join(METHODS)}")
        learned = self._over_seeds(self.strong, self._tuned("double_score"))["density"]
        found = float(f"{learned:.2g}")
        cells = {method: self._cells(method, found, weak) for method in methods}
        tuned_dense = self._best(self.dense, {}, init=self.inits, factor=self.factors)
        return _report(cells, self._over_seeds(self.dense, tuned_dense), found)


def _report(cells: dict[str, list[dict[str, Any]]], dense: dict[str, Any], found: float) -> Report:
    style = ".4g" if dense["metric"] == "loss" else ".2f"
    rows = [
        [name, *(mean_and_spread(c["test"], style) for c in row), f"{row[-1]['density']:.2f}"]
        for name, row in cells.items()
    ]
    rows.append(["dense, trained", "", "", mean_and_spread(dense["test"], style), "1.00"])
    labels = COLUMNS[0], f"{COLUMNS[1]}, {found}", COLUMNS[2]
    figure = new_figure(7, 1.6 + 0.4 * len(cells))
    axes = figure.subplots()
    for column, label in enumerate(labels):
        values = [row[column]["test"] for row in cells.values()]
        positions = [index + (column - 1) * 0.22 for index in range(len(cells))]
        means, errors = list(map(statistics.fmean, values)), list(map(spread, values))
        axes.errorbar(means, positions, xerr=errors, fmt="o", markersize=4, label=label)
    axes.axvline(
        statistics.fmean(dense["test"]), color="grey", linestyle=":", label="dense, trained"
    )
    axes.set_yticks(range(len(cells)), list(cells))
    axes.set_xlabel(f"test {dense['metric']}")
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    data = {"columns": COLUMNS, "density_found": found, "methods": cells, "dense": dense}
    return Report(data, ["method", *labels, "best density"], rows, figure)


def compare(
    make_model: Callable[[], nn.Module],
    train: Iterable[Any],
    validation: Iterable[Any],
    test: Iterable[Any],
    *,
    epochs: int,
    loss_fn: LossFn | None = None,
    methods: Iterable[str] = tuple(METHODS),
    seeds: Sequence[int] = (0, 1, 2),
    densities: Sequence[float] = DENSITIES,
    weak: bool = False,
    tune: bool = True,
    directory: str | Path | None = None,
) -> Report:
    """Compare pruning methods on your own model and data. This needs the ``plot`` extra.

    Args:
        make_model: builds a fresh plain model on the device to use.
        train: batches, as for :func:`fit`.
        validation: batches on which each method's weights, rate and best density are chosen.
        test: batches on which the results are reported.
        epochs: for every training.
        loss_fn: as for :func:`fit`.
        methods: names, by default all ten.
        seeds: one run each. Tuning uses the first.
        densities: among which each method's best is chosen.
        weak: train the surviving weights before judging a mask.
        tune: try three initialisations and three rates for each method.
        directory: keeps finished runs, so that a repeated call resumes. They are recognised by the
            model, the loss, `epochs` and the validation data: use another for other training data.

    Returns:
        A report that prints as a table and has ``data``, ``figure`` and ``save``.
    """
    new_figure(1, 1)  # Fail now if matplotlib is missing.
    digest = hashlib.sha256(repr(make_model()).encode())
    for batch in validation:
        map_tensors(lambda t: digest.update(bytes_of(t.cpu())) or t, batch)  # type: ignore[func-returns-value]
    context = [digest.hexdigest(), getattr(loss_fn, "__name__", repr(loss_fn)), epochs]
    with tempfile.TemporaryDirectory() as scratch, progress_bar("comparing", None) as bar:
        runs = Runs(Path(directory or scratch), context, bar)
        splits = Splits(train, validation, test)
        comparison = Comparison(
            make_model, lambda _: splits, runs, epochs, seeds, densities, loss_fn, tune
        )
        return comparison.report(weak, list(methods))
