"""The data, network and sizes that the studies share."""

import functools
from pathlib import Path
from typing import Any

from torch import nn

from ... import __version__
from ...architectures import mlp
from ...console import Bar
from ...model.summary import summary
from ...model.weights import init_weights
from ...training.evaluation import evaluate
from ...training.loop import fit
from ..data import SAMPLE, Splits, TensorBatches, load_images, tuning_splits
from ..extraction import usable_device
from ..runs import Runs


class Setup:
    """FashionMNIST and 784-256-256-10, or in a quick run the bundled sample and 784-16-10."""

    def __init__(self, directory: Path, data_dir: str, device: str, quick: bool, bar: Bar) -> None:
        self.data_dir, self.device, self.quick = data_dir, usable_device(device), quick
        self.epochs, self.seeds = 1 if quick else 5, range(2 if quick else 3)
        self.runs = Runs(directory, {"quick": quick, "version": __version__}, bar)

    @functools.cached_property
    def _splits(self) -> Any:
        return tuning_splits(
            load_images(SAMPLE if self.quick else "FashionMNIST", self.data_dir), 0
        )

    def splits(self, seed: int) -> Splits:
        train = self._splits.train
        return self._splits._replace(train=TensorBatches(train.inputs, train.targets, seed=seed))

    def mlp(self) -> nn.Module:
        return mlp(784, *([16] if self.quick else [256, 256]), 10).to(self.device)

    def random_mlp(self, seed: int, **options: Any) -> nn.Module:
        return init_weights(self.mlp(), seed, **options)

    def train(self, model: nn.Module, seed: int, **fit_options: Any) -> dict[str, Any]:
        """Fit, and return the test accuracy in percent with the densities."""
        data = self.splits(seed)
        fit(model, data.train, epochs=self.epochs, progress=False, **fit_options)
        table, accuracy = summary(model), evaluate(model, data.test).accuracy
        assert accuracy is not None
        return {"accuracy": 100 * accuracy, "density": table.density, "densities": table.densities}

    def over_seeds(self, run: Any, **settings: Any) -> dict[str, list[Any]]:
        results = [self.runs.get(run, **settings, seed=seed) for seed in self.seeds]
        return {key: [result[key] for result in results] for key in results[0]}
