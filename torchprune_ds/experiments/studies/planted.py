"""A teacher layer has a known mask. How much of it is recovered, with no density given?"""

from typing import Any

import torch
from torch import nn

from ...model.export import masks
from ...model.weights import init_weights
from ...scoring import double_score, edge_popup
from ...training.loop import fit
from ..data import TensorBatches
from ..runs import Report, mean_and_spread, new_figure, plot_series
from .setup import Setup

DENSITIES = (0.05, 0.2, 0.5, 0.8, 0.95)
METHODS: dict[str, Any] = {"double_score": double_score, "edge_popup": edge_popup}


def planted(setup: Setup) -> Report:
    def planted_run(method: str, density: float, seed: int) -> Any:
        student = init_weights(nn.Linear(128, 64, bias=False), seed)
        truth = torch.rand(student.weight.shape) < density
        inputs = torch.randn(4096, 128)
        batches = TensorBatches(inputs, inputs @ (student.weight.detach() * truth).T, seed=seed)
        METHODS[method](student.to(setup.device), seed=seed)
        epochs = 2 if setup.quick else 20
        fit(student, batches, epochs=epochs, loss_fn=nn.functional.mse_loss, progress=False)
        found = masks(student)["weight"].cpu()
        agreement = 100 * float((found == truth).double().mean())
        return {"density": float(found.double().mean()), "agreement": agreement}

    data = {
        method: {d: setup.over_seeds(planted_run, method=method, density=d) for d in DENSITIES}
        for method in METHODS
    }
    figure = new_figure(8, 3.2)
    labels = {"density": "recovered density", "agreement": "entries recovered (%)"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for method, results in data.items():
            plot_series(axes, {density: r[key] for density, r in results.items()}, method)
        axes.set(xlabel="planted density", ylabel=label)
    figure.axes[0].legend()
    rows = [
        [str(density), *(mean_and_spread(data[m][density][key]) for m in METHODS for key in labels)]
        for density in DENSITIES
    ]
    header = [
        "planted",
        "double_score: density",
        "agreement (%)",
        "edge_popup: density",
        "agreement (%)",
    ]
    return Report(data, header, rows, figure)
