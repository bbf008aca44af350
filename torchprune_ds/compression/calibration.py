"""Dividing the user's batches: some are held out, the first are measured, and all others train."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..sharding import Ranks
from ..training.calls import Call, call_for, tensors_in
from ..training.feed import Feed, length_of

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 8
# The sample stays in memory.
SAMPLE_BATCHES = 256
SAMPLE_BYTES = 2**30
# So do batches that have no length, or that must come round again without the held-out ones.
MOST_REMEMBERED_BYTES = 2**32
MOST_REMEMBERED_BATCHES = 100_000


@dataclass
class Calibration:
    held_out: list[Call]
    sample: list[Call]
    # Endless. It begins with the sample.
    stream: Iterator[Call]
    # The batches in one pass.
    length: int

    @property
    def is_held_out(self) -> bool:
        """A single batch has to serve every purpose."""
        return self.held_out[0] is not self.sample[0]


def divide(
    model: nn.Module,
    batches: Iterable[Any],
    held_out: Iterable[Any] | None,
    steps: int | None,
    ranks: Ranks,
) -> Calibration:
    """Every rank gets as many batches of each kind as any other, so that none waits for ever."""

    def calls(source: Iterable[Any]) -> Iterator[Call]:
        return (call_for(model, batch) for batch in source)

    def fewest(count: int) -> int:
        return min(ranks.collect(count))

    length = length_of(batches)
    if length is None:
        needed = None if steps is None else max(steps, SAMPLE_BATCHES) + MOST_HELD_OUT
        batches = _remembered(itertools.islice(batches, needed), "pass a list or a DataLoader")
        length = len(batches)
    if not (length := fewest(length)):
        raise ValueError("batches is empty")
    if held_out is not None:
        kept = list(calls(_remembered(held_out, "pass fewer held_out batches")))
        if not (kept := kept[: fewest(len(kept))]):
            raise ValueError("held_out is empty")
        stream = calls(Feed(batches, None).endless())
    elif length == 1:
        kept = [next(calls(batches))]
        stream = itertools.cycle(kept)
    else:
        first_pass = iter(batches)
        count = min(math.ceil(HELD_OUT_SHARE * length), MOST_HELD_OUT)
        kept, length = list(calls(itertools.islice(first_pass, count))), length - count
        if steps is not None and steps > length:
            # A second pass over a shuffling loader would train on the held-out examples.
            is_stored = isinstance(batches, Sequence)
            rest = first_pass if is_stored else _remembered(first_pass, "pass held_out=")
            first_pass = itertools.cycle(rest)
        stream = calls(first_pass)
    size = fewest(min(length, SAMPLE_BATCHES, max(SAMPLE_BYTES // _bytes_in(kept[0]), 1)))
    sample = list(itertools.islice(stream, size))
    return Calibration(kept, sample, itertools.chain(sample, stream), length)


def _bytes_in(batch: Any) -> int:
    return max(sum(tensor.nbytes for tensor in tensors_in(batch)), 1)


def _remembered(batches: Iterable[Any], remedy: str) -> list[Any]:
    remembered, size = [], 0
    for batch in batches:
        remembered.append(batch)
        size += _bytes_in(batch)
        if size > MOST_REMEMBERED_BYTES or len(remembered) > MOST_REMEMBERED_BATCHES:
            raise ValueError(
                f"the batches would have to stay in memory, and there are more than "
                f"{MOST_REMEMBERED_BATCHES:,} or {MOST_REMEMBERED_BYTES / 2**30:g} GiB of them; "
                f"{remedy}, or set fewer steps"
            )
    return remembered
