"""Timings for docs/speed.md: python tests/benchmarks/speed.py [SECTION ...] [--device cuda]"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import rivals
import torch
from timing import duration, interleave, ratio, seconds, show, stepper
from torch import nn
from torch.nn.utils import prune
from workloads import GPU_WORKLOADS, WORKLOADS, workload

import torchprune_ds as tds
from torchprune_ds import kernels
from torchprune_ds.experiments import mlp

ROUNDS = 21
RIVALS = {
    "torch's fixed mask": rivals.fixed_mask,
    "kthvalue": rivals.edge_popup(rivals.by_kthvalue),
    "topk": rivals.edge_popup(rivals.by_topk),
    "sort": rivals.edge_popup(rivals.by_sort),
}


def others(device):
    """Training steps with masks that are written in plain torch."""
    rows = []
    for name in WORKLOADS | (GPU_WORKLOADS if device == "cuda" else {}):
        fresh, batches = workload(name, device)
        calls = {key: stepper(attach(fresh()), batches) for key, attach in RIVALS.items()}
        calls["double_score"] = stepper(tds.double_score(fresh()), batches)
        times = interleave(calls)
        rows.append([name, *(ratio(times, key, "double_score") for key in RIVALS)])
    show("Rivals, in double_score steps, all under fused Adam", ["model", *RIVALS], rows)


def interfaces(device):
    """The other ways in, each against the same work on the dense model."""

    def each_by_apply(model):
        for pair in rivals.pairs_of(model):
            tds.DoubleScorePruning.apply(*pair)
        return model

    def by_global_call(model):
        tds.global_unstructured(rivals.pairs_of(model), amount=0.9)
        return model

    def half(batches):
        return [(x.bfloat16(), y) for x, y in batches]

    def evaluation(model, batches):
        return torch.no_grad()(lambda: model.eval()(batches[0][0]))

    def search(model, batches):
        pairs = rivals.pairs_of(twin := copy.deepcopy(model))
        search = tds.Search(twin, pairs, batches, progress=False)
        prune.global_unstructured(pairs, tds.DoubleScorePruning, search=search)

    rows = {}
    for name in ("mlp-256", "mlp-2048"):
        fresh, batches = workload(name, device)
        plain, live = fresh(), tds.double_score(fresh())
        dense = stepper(fresh(), batches)
        cases = {
            "apply": (stepper(each_by_apply(fresh()), batches), dense),
            "edge_popup": (stepper(tds.edge_popup(fresh()), batches), dense),
            "global_unstructured": (stepper(by_global_call(fresh()), batches), dense),
            "train_weights=True": (
                stepper(tds.double_score(fresh(), train_weights=True), batches),
                dense,
            ),
            "apply_masks, training the weights": (
                stepper(tds.apply_masks(fresh(), tds.masks(live), train_weights=True), batches),
                dense,
            ),
            "torch's call with a Search": (
                lambda: search(plain, batches),  # noqa: B023
                lambda: seconds(dense, len(batches)),  # noqa: B023
            ),
            "torch.compile": [
                stepper(torch.compile(m), batches) for m in (tds.double_score(fresh()), fresh())
            ],
            "bfloat16": [
                stepper(m.bfloat16(), half(batches)) for m in (tds.double_score(fresh()), fresh())
            ],
            "a forward pass with live masks": [evaluation(m, batches) for m in (live, plain)],
            "evaluate": [lambda m=m, b=batches: tds.evaluate(m, b) for m in (live, plain)],
        }
        for label, (ours, theirs) in cases.items():
            times = interleave({"ours": ours, "dense": theirs})
            rows.setdefault(label, []).append(ratio(times, "ours", "dense"))
    show(
        "Times the same work on the dense model",
        ["interface", "mlp-256", "mlp-2048"],
        [[k, *v] for k, v in rows.items()],
    )

    fresh, batches = workload("resnet18", device)
    models = {"ours": tds.double_score(fresh()), "dense": fresh()}
    times = interleave(
        {k: stepper(m.to(memory_format=torch.channels_last), batches) for k, m in models.items()},
        ROUNDS,
    )
    show(
        "Other work",
        ["work", "times dense"],
        [["resnet18, channels_last", ratio(times, "ours", "dense")], *generation(device)],
    )


def patterns(device):
    """Training steps under each pattern. The last layer and the first convolution fit none."""
    names, rows = (
        {"entries": None, "2:4": "2:4", "4:8": "4:8", "16x16": (16, 16), "1x4": (1, 4)},
        [],
    )

    def fits(name, module):
        weight = getattr(module, name.rpartition(".")[2])
        return weight.dim() > 1 and weight.shape[0] % 16 == weight.shape[1] % 16 == 0

    for name in ("mlp-256", "mlp-2048", "resnet18", "transformer"):
        fresh, batches = workload(name, device)
        models = {k: tds.double_score(fresh(), include=fits, pattern=p) for k, p in names.items()}
        times = interleave(
            {k: stepper(m, batches) for k, m in (models | {"dense": fresh()}).items()}
        )
        rows.append([name, *(ratio(times, key, "dense") for key in names)])
    show("Patterns, in dense steps under fused Adam", ["model", *names], rows)


def generation(device):
    import transformers

    config = transformers.GPT2Config(
        n_layer=4, n_embd=512, n_head=8, vocab_size=4096, bos_token_id=None, eos_token_id=None
    )
    plain = transformers.GPT2LMHeadModel(config).to(device).eval()
    live = tds.double_score(copy.deepcopy(plain))
    fixed = tds.apply_masks(copy.deepcopy(plain), tds.masks(live))

    def generate(model):
        model.generate(
            torch.ones(1, 4, dtype=torch.long, device=device), max_new_tokens=32, pad_token_id=0
        )

    def cached():
        with nn.utils.parametrize.cached():
            generate(live)

    calls = {
        "live masks": lambda: generate(live),
        "fixed masks": lambda: generate(fixed),
        "live masks in cached()": cached,
    }
    times = interleave(calls | {"dense": lambda: generate(plain)})
    return [[f"32 tokens from a small GPT-2, {key}", ratio(times, key, "dense")] for key in calls]


def scaling(device):
    """Masking one tensor whose scores drift or jump."""
    kinds = {
        "smooth": lambda t: t.uniform_(),
        "heavy-tailed": lambda t: t.cauchy_(),
        "16 distinct values": lambda t: t.random_(16),
    }
    rows = []
    for size in (10**power for power in range(4, 9)):
        row, layer = [f"{size:,}"], nn.Linear(size // 100, 100, bias=False, device=device)
        method = tds.DoubleScorePruning.apply(layer, "weight")
        scores, rival = method.scores.data, method.competitors.data

        def mask(layer=layer):
            return layer.weight

        for fill in kinds.values():
            fill(scores), fill(rival)
            mask()
            times = []
            for _ in range(9):
                if fill is not kinds["16 distinct values"]:
                    scores *= 1.0001
                times.append(seconds(mask))
            row.append(duration(times))
        times = []
        for scale in (1, 3, 9):
            scores.uniform_(0, scale), rival.uniform_(0, scale)
            times.append(seconds(mask))
        rows.append([*row, duration(times)])
    show("Masking one tensor", ["entries", *kinds, "after a jump"], rows)


def sparse(device):
    """to_sparse on a 4096-wide MLP."""
    rows = []
    for density in (0.02, 0.05, 0.1, 0.2, 0.3, 0.5):
        model = tds.init_weights(mlp(4096, 4096, 4096, 4096), 0, density=density).to(device)
        dense = tds.remove(tds.edge_popup(model, 1 - density))
        forced = tds.to_sparse(copy.deepcopy(dense), max_density=1)
        row = [density]
        for batch_size in (1, 64):
            x = torch.randn(batch_size, 4096, device=device)
            with torch.no_grad():
                torch.testing.assert_close(forced(x), dense(x), rtol=1e-4, atol=1e-4)
                times = interleave(
                    {"dense": lambda m=dense, x=x: m(x), "sparse": lambda m=forced, x=x: m(x)}, 5
                )
            chosen = tds.to_sparse(copy.deepcopy(dense), batch_size=batch_size)
            row += [
                ratio(times, "dense", "sparse"),
                "yes" if chosen[1].weight.is_sparse_csr else "no",
            ]
        rows.append(row)
    show(
        "Speed-up of sparse layers",
        ["density", "batch 1", "converted", "batch 64", "converted"],
        rows,
    )


def in_new_process(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, check=True
    ).stdout


def measured_memory(*arguments):
    # With this, glibc returns freed tensors at once, so resident memory is live memory.
    script = Path(__file__).with_name("memory.py")
    return json.loads(in_new_process(script, *arguments, MALLOC_MMAP_THRESHOLD_="65536"))


def memory(device):
    """Peak training memory beyond the dense model's, in float32 values for each masked entry."""
    rows = []
    for name in ("mlp-2048", "resnet18"):
        dense, entries = measured_memory("step", name, "dense", device)
        peaks = [
            measured_memory("step", name, key, device)[0]
            for key in ("double_score", "global amount", "fit")
        ]
        rows.append(
            [
                name,
                f"{dense / 1e6:.0f} MB",
                *(f"{(peak - dense) / 4 / entries:+.2f}" for peak in peaks),
            ]
        )
    show("Peak memory", ["model", "dense", "double_score", "global amount", "fit"], rows)


def operations(device):
    """Everything that happens once, on 100 million weights in 25 tensors of 16 MB."""
    show(
        "On 100 million weights",
        ["call", "seconds", "peak extra memory"],
        measured_memory("operations"),
    )


def startup(device):
    first_mask = "import torch, torchprune_ds as t\n"
    first_mask += "t.double_score(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()"
    extract = "-m", "torchprune_ds", "extract"
    with tempfile.TemporaryDirectory() as empty:
        calls = {
            "import torch": lambda: in_new_process("-c", "import torch"),
            "import torchprune_ds": lambda: in_new_process("-c", "import torchprune_ds"),
            "the same and a first step": lambda: in_new_process("-c", first_mask),
            "torchprune-ds extract": lambda: in_new_process(*extract),
        }
        rows = [[key, duration(t)] for key, t in interleave(calls, rounds=3).items()]
        cold = seconds(lambda: in_new_process(*extract, NUMBA_CACHE_DIR=empty))
    show(
        "A new process",
        ["work", "time"],
        [*rows, ["the same, compiling the kernels", duration([cold])]],
    )


SECTIONS = {
    f.__name__: f
    for f in (others, interfaces, patterns, scaling, sparse, memory, operations, startup)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--kernels", default="auto", choices=kernels.NAMES)
    args = parser.parse_args()
    # Adam's state turns denormal on these few batches, and slows whichever model gets there first.
    torch.set_flush_denormal(True)
    with tds.use_kernels(args.kernels):
        for section in args.sections or SECTIONS:
            SECTIONS[section](args.device)
