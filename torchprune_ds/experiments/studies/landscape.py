"""Sine regression: every pair of edge-popup densities, against one run of double scoring."""

import itertools
import math
import statistics
import time
from typing import Any

import torch
from torch import nn

from ...architectures import mlp
from ...model.summary import summary
from ...model.weights import init_weights
from ...scoring import double_score, edge_popup
from ...training.evaluation import evaluate
from ...training.loop import fit
from ..data import Splits, TensorBatches
from ..runs import Report, mean_and_spread, new_figure
from .setup import Setup

GRID = (0.1, 0.3, 0.5, 0.7, 0.9)
LAYERS = ("1", "3", "5")
WIDTH = 64


def sine_splits(seed: int) -> Splits:
    """One period of a sine, with inputs of unit variance."""
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(3, 1024, 1, generator=generator, device="cpu") * 2 - 1
    train, validation, test = zip(x * math.sqrt(3), torch.sin(math.pi * x), strict=True)
    return Splits(
        TensorBatches(*train, seed=seed), TensorBatches(*validation), TensorBatches(*test)
    )


def landscape(setup: Setup) -> Report:
    def sine_run(densities: list[float] | None, seed: int) -> Any:
        model = init_weights(mlp(1, WIDTH, WIDTH, 1), seed, distribution="kaiming_normal")
        if densities is None:
            double_score(model, seed=seed)
        else:
            layers = dict(zip(LAYERS, densities, strict=True))
            amounts = {name: 1 - layers[name[0]] for name, _ in model.named_parameters()}
            edge_popup(model, amounts, seed=seed)
        data, loss_fn, started = sine_splits(seed), nn.functional.mse_loss, time.perf_counter()
        epochs = 2 if setup.quick else 100
        fit(model.to(setup.device), data.train, epochs=epochs, loss_fn=loss_fn, progress=False)
        return {
            "seconds": time.perf_counter() - started,
            "validation": evaluate(model, data.validation, loss_fn).loss,
            "loss": evaluate(model, data.test, loss_fn).loss,
            "densities": [summary(model).densities[f"{layer}.weight"] for layer in LAYERS],
        }

    grid = GRID[1:3] if setup.quick else GRID
    sweep = {
        point: setup.over_seeds(sine_run, densities=list(point))
        for point in itertools.product(grid, repeat=len(LAYERS))
    }
    ours = setup.over_seeds(sine_run, densities=None)
    found = [statistics.fmean(values) for values in zip(*ours["densities"], strict=True)]
    ranked = sorted(sweep, key=lambda point: statistics.fmean(sweep[point]["validation"]))
    sweep_seconds = sum(statistics.fmean(result["seconds"]) for result in sweep.values())

    def row(label: str, result: Any, densities: Any, runs: int) -> list[str]:
        seconds = sweep_seconds if runs > 1 else statistics.fmean(result["seconds"])
        listed = ", ".join(f"{density:.2f}" for density in densities)
        return [label, listed, mean_and_spread(result["loss"], ".1e"), str(runs), f"{seconds:.1f}"]

    half, median = (0.5,) * len(LAYERS), ranked[len(ranked) // 2]
    rows = [
        row("double scoring", ours, found, 1),
        row("edge-popup, best of the sweep", sweep[ranked[0]], ranked[0], len(sweep)),
        row("edge-popup at 0.5", sweep[half], half, 1),
        row("edge-popup, median of the sweep", sweep[median], median, 1),
    ]
    title = "; ".join(f"{r[0]}: loss {r[2].split()[0]}, {r[3]} run(s), {r[4]} s" for r in rows[:2])
    data = {"double_score": ours, "sweep": [{"point": p, **r} for p, r in sweep.items()]}
    header = ["method", "layer densities", "test loss", "runs", "seconds"]
    return Report(data, header, rows, _heat_maps(sweep, grid, found, ranked[0], title))


def _heat_maps(sweep: Any, grid: Any, found: list[float], best: Any, title: str) -> Any:
    """One map for each density of the first layer."""
    logs = {point: math.log10(statistics.fmean(result["loss"])) for point, result in sweep.items()}
    figure = new_figure(11, 3.2)
    panels = dict(zip(grid, figure.subplots(1, len(grid), sharey=True), strict=True))
    for first, axes in panels.items():
        values = [[logs[first, hidden, last] for hidden in grid] for last in grid]
        image = axes.pcolormesh(
            grid, grid, values, vmin=min(logs.values()), vmax=max(logs.values())
        )
        axes.set(title=f"first layer {first}", xlabel="hidden layer", xticks=grid, yticks=grid)
    panels[grid[0]].set_ylabel("last layer")
    nearest = min(grid, key=lambda density: abs(density - found[0]))
    panels[nearest].plot(*found[1:], "r*", markersize=14, label="double scoring")
    panels[best[0]].plot(*best[1:], "wo", markeredgecolor="k", label="best of the sweep")
    figure.colorbar(image, ax=list(panels.values()), label="log10 of edge-popup's test loss")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title, fontsize=10)
    return figure
