"""Interleaved timing, so that a drifting machine favours nobody."""

import itertools
import statistics
import time

import torch
from torch import nn

import torchprune_ds as tds
from torchprune_ds.report import text_table


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call, repeats=1):
    if isinstance(call, FitTimer):
        return call(repeats)
    started = now()
    for _ in range(repeats):
        call()
    return (now() - started) / repeats


class FitTimer:
    """Times steps inside ``fit``, from the moments at which it asks for a batch."""

    def __init__(self, model, batches):
        self.model, self.batches = model, batches

    def __call__(self, steps=1):
        stamps = []

        def stream():
            for batch in itertools.cycle(self.batches):
                stamps.append(now())
                yield batch

        tds.fit(self.model, stream(), epochs=1, steps_per_epoch=steps + 3, progress=False)
        return (stamps[-1] - stamps[2]) / steps


def interleave(calls, rounds=11, burst=0.1):
    """Seconds per call in each round. An untimed call first refills the caches."""
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = max(1, round(burst / seconds(call)))
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if repeats[name] > 1 and not isinstance(call, FitTimer):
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
    print(f"\n{title}\n\n{text_table(header, [list(map(str, row)) for row in rows])}", flush=True)
