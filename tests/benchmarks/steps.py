"""The step table in docs/speed.md: python tests/benchmarks/steps.py [OTHER_CHECKOUT ...]

Every model runs in a process of its own, as a user's would, and the processes take turns.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from timing import duration, now, ratio, show
from torch import nn
from workloads import GPU_WORKLOADS, LATE, VARIANTS, WORKLOADS, workload

import torchprune_ds as tds

# A burst holds whole periods of the extra work that fit's optimizer does at intervals.
PERIOD = 16


def serve(name, variant, fused):
    """Take as many steps as each line of input says, and print the seconds that one took."""
    torch.set_flush_denormal(True)
    fresh, batches = workload(name, ARGS.device)
    stream = itertools.cycle(batches)

    def requested():
        for line in sys.stdin:
            yield next(stream)
            started = now()
            yield from itertools.islice(stream, int(line))
            print((now() - started) / int(line), flush=True)

    if variant == "fit":
        tds.fit(tds.double_score(fresh()), requested(), epochs=1, progress=False)
        return
    model = VARIANTS[variant](fresh())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, 1e-3, fused=fused == "True" or None)
    for x, y in requested():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def start(checkout, *arguments):
    return subprocess.Popen(
        [sys.executable, __file__, *sys.argv[1:], "--serve", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def run(worker, steps):
    # Let the last worker's threads stop spinning.
    time.sleep(0.02)
    print(steps, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare(checkouts, names, variants, rounds, late):
    rows = []
    for name in names:
        for fused in (True, False) if name.startswith("mlp") and late else (True,):
            keys = list(itertools.product(variants, checkouts))
            workers = {"dense": start(checkouts[-1], name, "dense", fused)}
            workers |= {key: start(key[1], name, key[0], fused) for key in keys}
            for worker in workers.values():
                run(worker, 2 * PERIOD if name != "resnet18" else 4)
            steps = max(round(0.1 / run(workers["dense"], 2)), 2)
            steps = steps if steps < 3 else steps + -steps % PERIOD
            for stage in ("early", "late") if fused and late else ("early",):
                for worker in workers.values() if stage == "late" else ():
                    run(worker, LATE.get(name, 60))
                times = {key: [] for key in workers}
                for _, key in itertools.product(range(rounds), workers):
                    times[key].append(run(workers[key], steps))
                label = [name, "fused Adam" if fused else "Adam", stage, duration(times["dense"])]
                for checkout in checkouts:
                    ratios = (ratio(times, (variant, checkout), "dense") for variant in variants)
                    rows.append([*label, checkout.name, *ratios])
            for worker in workers.values():
                worker.communicate()
    show("Dense steps a step", ["model", "optimizer", "stage", "dense", "code", *variants], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path)
    parser.add_argument("--models", nargs="+", default=WORKLOADS, choices=WORKLOADS | GPU_WORKLOADS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--variants", nargs="+", default=[*list(VARIANTS)[1:], "fit"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--quick", action="store_true", help="fused Adam and early steps only")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    ARGS = parser.parse_args()
    if ARGS.serve:
        with tds.use_kernels(ARGS.kernels):
            serve(*ARGS.serve)
    else:
        checkouts = [*ARGS.checkouts, Path(__file__).resolve().parents[2]]
        compare(checkouts, ARGS.models, ARGS.variants, ARGS.rounds, not ARGS.quick)
