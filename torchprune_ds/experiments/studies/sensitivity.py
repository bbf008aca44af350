"""How accuracy depends on the density setting, the scale of the scores, the rate and the seed."""

from typing import Any

import torch

from ...interop.prune import DoubleScorePruning
from ...optim.optimizer import score_lr
from ...scoring import double_score, edge_popup
from ...training.loop import planned_steps
from ..runs import Report, mean_and_spread, new_figure, plot_series
from .setup import Setup

SWEEPS = {
    "density setting": (0.02, 0.1, 0.3, 0.5, 0.7, 0.9),
    "score scale": (0.1, 1.0, 10.0),
    "rate factor": (0.1, 0.3, 1.0, 3.0, 10.0),
}


def sensitivity(setup: Setup) -> Report:
    def sensitivity_run(method: str, density: float, scale: float, factor: float, seed: int) -> Any:
        model = setup.random_mlp(seed)
        if method == "edge_popup":
            edge_popup(model, 1 - density, seed=seed)
        else:
            double_score(model, seed=seed)
        for layer in model.modules():
            if isinstance(layer, DoubleScorePruning):
                if layer.competitors is not None:
                    # The augmented density: the share of the 2n scores that is selected.
                    layer.keep = round(2 * layer.scores.numel() * density)
                with torch.no_grad():
                    for scores in layer.parameters():
                        scores.mul_(scale)
        usual = score_lr(planned_steps(setup.splits(seed).train, setup.epochs))
        return setup.train(model, seed, lr=factor * usual)

    figure = new_figure(10, 3.4)
    data: dict[str, Any] = {}
    rows = []
    for axes, (sweep, values) in zip(figure.subplots(1, 3), SWEEPS.items(), strict=True):
        values = values[:: len(values) - 1] if setup.quick else values
        data[sweep] = {"double_score": {}, "edge_popup": {}}
        for method, results in data[sweep].items():
            for value in values:
                density, scale, factor = (
                    dict(zip(SWEEPS, (0.5, 1.0, 1.0), strict=True)) | {sweep: value}
                ).values()
                results[value] = setup.over_seeds(
                    sensitivity_run, method=method, density=density, scale=scale, factor=factor
                )
            plot_series(axes, {value: r["accuracy"] for value, r in results.items()}, method)
        axes.set(xlabel=sweep, xscale="linear" if sweep == "density setting" else "log")
        for value in values:
            ours, rival = (results[value] for results in data[sweep].values())
            cells = ours["accuracy"], ours["density"], rival["accuracy"]
            rows.append([sweep, f"{value:g}", *map(mean_and_spread, cells)])
    figure.axes[0].set_ylabel("test accuracy (%)")
    figure.axes[0].legend()
    return Report(
        data, ["sweep", "value", "double_score", "its density", "edge_popup"], rows, figure
    )
