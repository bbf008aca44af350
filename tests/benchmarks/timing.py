"""Interleaved timing, so that a drifting machine favours nobody."""

import itertools
import statistics
import time

import torch
from torch import nn

import torchprune_ds as tds
from torchprune_ds.console import text_table
from torchprune_ds.optim.damping import RENEW_EVERY


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(call, repeats=1):
    started = now()
    for _ in range(repeats):
        call()
    return (now() - started) / repeats


class InFit:
    """Steps of one long ``fit``, as a call that can be interleaved with others.

    ``fit`` owns the loop, so the timing runs inside the generator that gives it batches.
    """

    # Its optimizer does extra work at intervals, and a burst must hold its share of that.
    PERIOD = RENEW_EVERY

    def __init__(self, model, batches):
        self.model, self.batches = model, itertools.cycle(batches)

    def host(self, timing):
        """Run the generator `timing`, and return its result."""
        results = []

        def stream():
            results.append((yield from timing))

        tds.fit(self.model, stream(), epochs=1, progress=False)
        return results[0]


def burst(call, repeats):
    """``seconds`` as a generator, which yields a batch for each step of an `InFit`."""
    if not isinstance(call, InFit):
        return seconds(call, repeats)
    started = now()
    yield from itertools.islice(call.batches, repeats)
    return (now() - started) / repeats


def in_rounds(calls, rounds=11, length=0.1):
    """Seconds per call in each round. An untimed call first refills the caches."""
    repeats = {}
    for name, call in calls.items():
        # The first two steps compile, and allocate what later ones reuse.
        yield from burst(call, 2)
        count = max(1, round(length / (yield from burst(call, 1))))
        repeats[name] = count + (-count % call.PERIOD if isinstance(call, InFit) else 0)
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            yield from burst(call, 1)
            times[name].append((yield from burst(call, repeats[name])))
    return times


def interleave(calls, rounds=11, length=0.1):
    timing = in_rounds(calls, rounds, length)
    for call in calls.values():
        if isinstance(call, InFit):
            return call.host(timing)
    try:
        next(timing)
    except StopIteration as finished:
        return finished.value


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
