"""A ResNet-18 at a quarter of its work: python tests/benchmarks/channels.py CIFAR SECTION ...

CIFAR is a folder with CIFAR-10 as train/CLASS/*.jpg and test/CLASS/*.jpg. Torch-Pruning's settings
are chosen on a validation split with seed 0. Finished runs are kept in --out.
"""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path

import safetensors.torch
import timm
import torch
import torch.utils.flop_counter
from small_networks import fine_tune
from timing import duration, interleave, ratio, show
from torch import nn

import torchprune_ds as tds
from torchprune_ds.experiments import TensorBatches, load_images
from torchprune_ds.experiments.runs import Runs, mean_and_spread

NAME, DENSE_STEPS, STEPS, BATCH, KEPT, MULTIPLE = "resnet18.a1_in1k", 700, 300, 64, 0.25, 8
IMPORTANCES = "GroupMagnitudeImportance", "GroupTaylorImportance", "LAMPImportance"
EXAMPLE = torch.zeros(1, 3, 32, 32)


@functools.cache
def splits():
    path = RUNS.path({"data": "CIFAR-10"}, ".safetensors")
    if not path.exists():
        images = load_images(ARGS.cifar)
        order = torch.randperm(50_000, generator=torch.Generator().manual_seed(0))
        parts = {"train": order[:47_000], "validation": order[47_000:]}
        data = {name: [tensor[part] for tensor in images.train] for name, part in parts.items()}
        named = (data | {"test": images.test}).items()
        safetensors.torch.save_file({f"{k} {i}": v[i] for k, v in named for i in (0, 1)}, path)
    data = safetensors.torch.load_file(path)
    names = "train", "validation", "test"
    return {name: ((data[f"{name} 0"] / 255 - 0.45) / 0.225, data[f"{name} 1"]) for name in names}


def batches(seed):
    # Not the order in which the dense model saw them.
    return TensorBatches(*splits()["train"], BATCH, seed + 1)


def accuracy(model, split):
    return 100 * tds.evaluate(model, TensorBatches(*splits()[split], 250)).accuracy


def dense():
    path = RUNS.path({"model": NAME}, ".safetensors")
    model = timm.create_model(NAME, pretrained=not path.exists(), num_classes=10)
    if not path.exists():
        fine_tune(model, batches(-1), DENSE_STEPS, 3e-3)
        safetensors.torch.save_model(model, path)
    safetensors.torch.load_model(model, path)
    return model.eval()


def multiply_adds(model):
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        model.eval()(EXAMPLE)
    return counter.get_total_flops() // 2


def torch_pruning(importance, is_global, rate, seed):
    """It prunes in small steps until the budget is met, with fresh gradients where they count."""
    import torch_pruning as tp

    model, stream = dense(), iter(batches(seed))
    options = {"global_pruning": is_global, "round_to": MULTIPLE, "max_pruning_ratio": 0.9}
    pruner = tp.pruner.BasePruner(
        model,
        EXAMPLE,
        getattr(tp.importance, importance)(),
        pruning_ratio=1.0,
        iterative_steps=50,
        ignored_layers=[model.fc],
        **options,
    )
    budget = KEPT * multiply_adds(model)
    while multiply_adds(model) > 1.02 * budget:
        model.zero_grad()
        for x, y in itertools.islice(stream, 2 if "Taylor" in importance else 0):
            nn.functional.cross_entropy(model(x), y).backward()
        pruner.step()
    model.zero_grad()
    fine_tune(model.train(), batches(seed), STEPS, rate)
    return figures(model)


def ours(seed, **options):
    settings = {"cost": "flops", "multiple": MULTIPLE, "train_weights": True, "steps": STEPS}
    model = tds.compress(dense(), batches(seed), 1 - KEPT, pattern="channels", **settings | options)
    tds.save_ticket(small := tds.shrink(model), RUNS.path({"ours": seed}, ".safetensors"))
    return figures(small)


def whole():
    return figures(dense())


def figures(model):
    found = {split: accuracy(model, split) for split in ("validation", "test")}
    return found | {"work": multiply_adds(model), "size": sum(map(torch.numel, model.parameters()))}


def best_rival():
    def score(settings):
        return RUNS.get(torch_pruning, **settings, seed=0)["validation"]

    grid = itertools.product(IMPORTANCES, (False, True))
    best = max(({"importance": i, "is_global": g, "rate": 3e-3} for i, g in grid), key=score)
    while True:
        near = [best | {"rate": float(f"{best['rate'] * f:.3g}")} for f in (1, 1 / 3, 3)]
        if (better := max(near, key=score)) == best:
            return best
        best = better


def accuracies():
    def row(label, runs):
        means = (sum(run[key] for run in runs) / len(runs) / 1e6 for key in ("work", "size"))
        return [label, mean_and_spread([run["test"] for run in runs]), *(f"{m:.2f}" for m in means)]

    best = best_rival()
    rows = [
        row("dense", [RUNS.get(whole)]),
        row(f"Torch-Pruning {best}", [RUNS.get(torch_pruning, **best, seed=s) for s in range(3)]),
        row("compress", [RUNS.get(ours, seed=seed) for seed in range(3)]),
    ]
    show("ResNet-18", ["method", "test accuracy", "M multiply-adds", "M parameters"], rows)


def in_onnx_runtime(model, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's threads would spin on the cores that the other one is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(model, (x,), Path(folder, "m.onnx"), input_names=["x"], verbose=False)
        session = onnxruntime.InferenceSession(Path(folder, "m.onnx"), options)
    return functools.partial(session.run, None, {"x": x.numpy()})


@torch.no_grad()
def latency():
    RUNS.get(ours, seed=0)
    models = {"dense": dense(), "shrunk": tds.from_ticket(RUNS.path({"ours": 0}, ".safetensors"))}
    rows = []
    for size, runtime in itertools.product((32, 1), (functools.partial, in_onnx_runtime)):
        x = torch.randn(size, 3, 32, 32)
        times = interleave({name: runtime(model, x) for name, model in models.items()})
        label = "ONNX Runtime" if runtime is in_onnx_runtime else "torch"
        rows.append([label, size, *map(duration, times.values()), ratio(times, "dense", "shrunk")])
    show("Latency", ["runtime", "batch", "dense", "shrunk", "times as fast"], rows)


SECTIONS = {"accuracy": accuracies, "latency": latency}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar")
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--out", default="results")
    ARGS = parser.parse_args()
    RUNS = Runs(Path(ARGS.out), "channels")
    torch.set_flush_denormal(True)
    for section in ARGS.sections:
        SECTIONS[section]()
