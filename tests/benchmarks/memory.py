"""Peak memory of one piece of work. speed.py runs this in a new process. Linux only."""

import gc
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from timing import seconds, stepper
from torch import nn
from workloads import VARIANTS, workload

import torchprune_ds as tds
from torchprune_ds.model.selectors import choose


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(call, device="cpu"):
    """Seconds, and the most bytes held beyond those held before."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return seconds(call), torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return seconds(call), status("VmHWM") - before


def step(name, variant, device):
    fresh, batches = workload(name, device)

    def train(variant):
        if variant == "fit":
            tds.fit(tds.double_score(fresh()), batches[:4], epochs=1, progress=False)
        else:
            seconds(stepper(VARIANTS[variant](fresh()), batches), 4)

    # Load every library first, so that only tensors are counted.
    train(variant)
    entries = sum(target.site.weight.numel() for target in choose(fresh())[0])
    return measure(lambda: train(variant), device)[1], entries


def operations():
    def build(width):
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(25)))

    with tempfile.TemporaryDirectory() as folder:
        for width in (300, 2000):  # The first pass loads every library.
            model, plain, path = build(width), build(width), Path(folder, "ticket")
            calls = [
                ("double_score", tds.double_score, model),
                ("summary", tds.summary, model),
                ("save_ticket, with a base model", tds.save_ticket, model, path),
                ("load_ticket, with a base model", tds.load_ticket, plain, path),
                ("unload_ticket", tds.unload_ticket, plain),
                ("init_weights", tds.init_weights, model, 0),
                ("save_ticket, seeded", tds.save_ticket, model, path),
                ("load_ticket, seeded", tds.load_ticket, plain, path),
                ("remove", tds.remove, model),
            ]
            rows = []
            for label, function, *arguments in calls:
                time, peak = measure(lambda f=function, a=arguments: f(*a))
                rows.append([label, f"{time:.2f}", f"{max(peak, 0) / 1e6:.0f} MB"])
        return [*rows, ["the file", "", f"{path.stat().st_size / 1e6:.1f} MB"]]


if __name__ == "__main__":
    print(json.dumps({"step": step, "operations": operations}[sys.argv[1]](*sys.argv[2:])))
