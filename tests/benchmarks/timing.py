"""Interleaved timing, so that a drifting machine favours nobody."""

import itertools
import statistics
import time

import torch
from torch import nn


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call, repeats=1):
    started = now()
    for _ in range(repeats):
        call()
    return (now() - started) / repeats


def interleave(calls, rounds=11, length=0.1):
    """Seconds per call in each round. An untimed call first refills the caches."""
    repeats = {}
    for name, call in calls.items():
        # The first two steps compile, and allocate what later ones reuse.
        seconds(call, 2)
        repeats[name] = max(1, round(length / seconds(call)))
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            times[name].append(seconds(call, repeats[name]))
    return times


def ratio(times, name, baseline):
    """The median of the rounds' ratios, with half the distance between their quartiles."""
    ratios = [a / b for a, b in zip(times[name], times[baseline], strict=True)]
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.2f} ± {(high - low) / 2:.2f}"


def duration(values):
    median = statistics.median(values)
    return f"{1e3 * median:.4g} ms" if median < 1 else f"{median:.1f} s"


def stepper(model, batches, fused=True):
    """A user's own loop, one step a call."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(parameters, 1e-3, fused=fused or None)
    stream = itertools.cycle(batches)

    def step():
        x, y = next(stream)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def show(title, header, rows):
    # Not at the top: steps.py runs this file on other checkouts, which may lack it.
    from torchprune_ds.console import text_table

    print(f"\n{title}\n\n{text_table(header, [list(map(str, row)) for row in rows])}", flush=True)
