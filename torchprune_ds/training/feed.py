"""Pass after pass over the batches, from a position that can be saved and found again."""

import collections
import contextlib
import itertools
import random
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.fingerprints import bytes_of
from .batches import map_tensors


class Randomness:
    """The global generators, and those of torch's that the batches or their samplers hold."""

    def __init__(self, batches: Iterable[Any], device: torch.device) -> None:
        batch_sampler = getattr(batches, "batch_sampler", None)
        holders = batches, *(getattr(owner, "sampler", None) for owner in (batches, batch_sampler))
        values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
        self.generators = [torch.default_generator]
        self.generators += [value for value in values if isinstance(value, torch.Generator)]
        self.device = None if device.type == "cpu" else device

    def state(self) -> dict[str, Any]:
        kind, keys, *rest = np.random.get_state()
        return {
            "torch": [generator.get_state() for generator in self.generators],
            "device": self.device
            and torch.get_device_module(self.device).get_rng_state(self.device),
            "python": random.getstate(),
            "numpy": (kind, torch.from_numpy(np.asarray(keys, np.int64)), *rest),
        }

    def restore(self, state: dict[str, Any]) -> None:
        for generator, value in zip(self.generators, state["torch"], strict=False):
            generator.set_state(value)
        if self.device is not None and state["device"] is not None:
            torch.get_device_module(self.device).set_rng_state(state["device"], self.device)
        random.setstate(state["python"])
        kind, keys, *rest = state["numpy"]
        np.random.set_state((kind, keys.numpy(), *rest))


class Feed:
    def __init__(self, batches: Iterable[Any], randomness: Randomness | None) -> None:
        """Only with `randomness` can the position be saved."""
        self.batches, self.randomness = batches, randomness
        # The passes that are complete, and the batches that have been taken from the next.
        self.passes = self.taken = 0
        self.iterator: Iterator[Any] | None = None
        # Of the pass that began last: the generators before it, and its first batch's checksum.
        self.beginning: tuple[dict[str, Any], int] | None = None

    def rest_of_pass(self) -> Iterator[Any]:
        if self.iterator is None:
            before = self.randomness and self.randomness.state()
            first, self.iterator = self._open(self.passes)
            self.beginning = (before, _checksum(first)) if before else None
            self.iterator = itertools.chain([first], self.iterator)
        for batch in self.iterator:
            self.taken += 1
            yield batch
        self.passes, self.taken, self.iterator = self.passes + 1, 0, None

    def endless(self) -> Iterator[Any]:
        while True:
            yield from self.rest_of_pass()

    def position(self) -> dict[str, Any]:
        assert self.randomness is not None
        where = {"passes": self.passes, "taken": self.taken, "beginning": self.beginning}
        return where | {"generators": self.randomness.state()}

    def go_to(self, position: dict[str, Any]) -> None:
        assert self.randomness is not None
        self.passes, self.taken = position["passes"], position["taken"]
        self.beginning = position["beginning"]
        if self.beginning is not None:
            iterator = self._reopen(self.passes - (not self.taken), *self.beginning)
            if self.taken:
                collections.deque(itertools.islice(iterator, self.taken - 1), maxlen=0)
                self.iterator = iterator
        self.randomness.restore(position["generators"])

    def _open(self, index: int) -> tuple[Any, Iterator[Any]]:
        # Without this, a DistributedSampler repeats its first order.
        if hasattr(sampler := getattr(self.batches, "sampler", None), "set_epoch"):
            sampler.set_epoch(index)  # type: ignore[union-attr]
        iterator = iter(self.batches)
        for first in iterator:
            return first, iterator
        raise ValueError("batches is empty, or was used up before training ended")

    def _reopen(self, index: int, generators: dict[str, Any], checksum: int) -> Iterator[Any]:
        """Batches that keep a state of their own get to a pass by beginning each earlier one."""
        assert self.randomness is not None
        for _ in range(index + 1):
            self.randomness.restore(generators)
            first, iterator = self._open(index)
            if _checksum(first) == checksum:
                return iterator
        warnings.warn(
            "the batches are not those that the checkpoint saw, so training goes on, but not "
            "exactly as it would have; persistent workers that augment have this effect",
            stacklevel=6,
        )
        return iterator


def length_of(batches: Iterable[Any]) -> int | None:
    # A DataLoader over an iterable dataset has __len__, but may raise from it.
    with contextlib.suppress(TypeError):
        return len(batches) or None  # type: ignore[arg-type]
    return None


def _checksum(batch: Any) -> int:
    checksums = []

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            checksums.append(zlib.crc32(bytes_of(tensor.to("cpu", copy=True))))
        return tensor

    map_tensors(note, batch)
    return sum(checksums)
