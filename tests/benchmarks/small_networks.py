"""Pruning a trained MLP and CNN: python tests/benchmarks/small_networks.py [mlp] [cnn]

The rivals are written on torch's own pruning. Their rates are chosen on a validation split with
seed 0, and ours are the defaults. Finished runs are kept in --out.
"""

import argparse
import functools
import itertools
from pathlib import Path

import safetensors.torch
import torch
from timing import show
from torch import nn
from torch.nn.utils import prune

import torchprune_ds as tds
from torchprune_ds.experiments import load_images, mlp
from torchprune_ds.experiments.data import tuning_splits
from torchprune_ds.experiments.runs import Runs, mean_and_spread

STEPS, EPOCHS, SEEDS, AMOUNTS = 400, 5, range(3), (0.9, 0.98)
RATES = [1e-3, 3e-3, 1e-2]


def cnn():
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU()

    layers = *block(1, 32), *block(32, 64), *block(64, 64), nn.Flatten(), nn.Linear(1024, 10)
    return nn.Sequential(*layers)


NETWORKS = {"mlp": lambda: mlp(784, 256, 256, 10), "cnn": cnn}


@functools.cache
def images():
    return load_images("FashionMNIST", ARGS.data_dir)


def trained(network, seed):
    path = RUNS.path({"network": network, "seed": seed}, ".safetensors")
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = NETWORKS[network]()
        if not path.exists():
            fine_tune(model, tuning_splits(images(), seed).train, None, 1e-3)
            safetensors.torch.save_model(model, path)
    safetensors.torch.load_model(model, path)
    return model


def fine_tune(model, batches, steps, rate, before_step=lambda step: None):
    steps = steps or EPOCHS * len(batches)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    stream = itertools.chain.from_iterable(itertools.repeat(batches))
    for step, (x, y) in zip(range(steps), stream, strict=False):
        before_step(step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        schedule.step()


def magnitude(model, batches, amount, rate, gradual):
    """Global ranking. Gradually means a cubic ramp over the first half, every ten steps."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]
    pairs, total = [(m, "weight") for m in layers], sum(m.weight.numel() for m in layers)

    def before_step(step):
        if step == 0 or (gradual and step % 10 == 0 and step <= STEPS // 2):
            share = 1 - (1 - 2 * step / STEPS) ** 3 if gradual else 1
            for layer in layers if step else ():
                prune.remove(layer, "weight")
            prune.global_unstructured(
                pairs, prune.L1Unstructured, amount=round(amount * share * total)
            )

    fine_tune(model, batches, STEPS, rate, before_step)


def run(network, method, amount, rate, seed):
    model, data = trained(network, seed), tuning_splits(images(), seed)
    if method.startswith("compress"):
        options = {"steps": STEPS, "train_weights": "frozen" not in method, "progress": False}
        tds.compress(model, data.train, amount, **options)
    elif amount:
        magnitude(model, data.train, amount, rate, method == "gradual")
    return {
        split: 100 * tds.evaluate(model, getattr(data, split)).accuracy
        for split in ("validation", "test")
    }


def best_rate(**settings):
    """The grid grows while its best lies at an edge."""
    rates = list(RATES)
    while True:
        best = max(rates, key=lambda r: RUNS.get(run, **settings, rate=r, seed=0)["validation"])
        if rates[0] < best < rates[-1]:
            return best
        rates = sorted([*rates, best * 3 if best == rates[-1] else best / 3])


def cell(network, method, amount):
    settings = {"network": network, "method": method, "amount": amount}
    rate = best_rate(**settings) if method in ("one-shot", "gradual") else None
    tests = [RUNS.get(run, **settings, rate=rate, seed=seed)["test"] for seed in SEEDS]
    return mean_and_spread(tests) + (f" at {rate:.1g}" if rate else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--out", default="results")
    parser.add_argument("--data-dir", default="data")
    ARGS = parser.parse_args()
    RUNS = Runs(Path(ARGS.out), "small networks")
    torch.set_flush_denormal(True)
    for name in ARGS.networks:
        methods = "one-shot", "gradual", "compress", "compress, frozen"
        rows = [[method, *(cell(name, method, a) for a in AMOUNTS)] for method in methods]
        show(f"{name}, dense {cell(name, 'dense', 0)}", ["method", *map(str, AMOUNTS)], rows)
