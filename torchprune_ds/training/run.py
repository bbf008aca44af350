"""One call of ``fit``: its steps and epochs, and all that it takes to resume it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._compat import unwrap
from ..console import Bar
from ..model.export import current_masks
from ..model.targets import targets_of
from ..optim.schedules import WarmupDecay
from ..sharding import is_sharded
from .best import Best
from .checkpoint import (
    check_storable,
    read_checkpoint,
    sharded_like,
    uninterrupted,
    whole,
    write_checkpoint,
)
from .evaluation import Metrics, Tally
from .feed import Feed
from .state import History, Hook, State
from .update import Updater

COUNTERS = ("step", "epoch", "steps_per_epoch", "loss", "stop")


@dataclass
class Run:
    state: State
    feed: Feed
    updater: Updater
    scheduler: WarmupDecay
    hooks: Sequence[Hook]
    validate: Callable[[], Metrics] | None
    best: Best | None
    # The arguments of fit that a checkpoint must share.
    settings: dict[str, Any]
    checkpoint: Path | None

    def __post_init__(self) -> None:
        self.ranks = self.updater.ranks
        self.tally = Tally(self.ranks)
        # The feed's position when everything was last in step, or None during a change.
        self.position: dict[str, Any] | None = None
        if self.checkpoint is not None:
            check_storable(self.state.model)

    def train(self, bar: Bar) -> None:
        state = self.state
        try:
            while state.epoch < state.epochs and not state.stop:
                for batches in self._rest_of_epoch():
                    self._step(batches)
                    bar.advance()
                    if state.stop:
                        break
                bar.describe(self._end_epoch())
                self._save()
        except KeyboardInterrupt:
            # Other ranks may be a step ahead, so they resume from the last epoch's end.
            if not self.ranks.groups:
                self._save()
            raise
        if self.best is not None:
            self.best.restore(state.model)

    def _rest_of_epoch(self) -> Iterator[list[Any]]:
        state, steps = self.state, self.settings["steps_per_epoch"]
        if steps is None:
            batches = self.feed.rest_of_pass() if self.feed.passes == state.epoch else iter(())
        else:
            batches, steps = self.feed.endless(), steps * (state.epoch + 1) - state.step
        size = self.settings["accumulate"]
        return itertools.islice(iter(lambda: list(itertools.islice(batches, size)), []), steps)

    def _step(self, batches: list[Any]) -> None:
        state, updater = self.state, self.updater
        self.scheduler.go_to(state.step, state.total_steps)
        for hook in self.hooks:
            hook.before_step(state)
        with contextlib.ExitStack() as change:
            with updater.guard.restoring_buffers():
                state.loss, outcomes = updater.backward(batches)
                state.skip_update = False
                for hook in self.hooks:
                    hook.after_backward(state)
                if not state.skip_update:
                    updater.check_gradients()
                if self.checkpoint is not None:
                    change.enter_context(self._as_one_change())
            updater.update(state.skip_update)
            for outcome in outcomes:
                self.tally.add(outcome)
            state.step += 1
        self._call([hook.after_step for hook in self.hooks])

    def _end_epoch(self) -> str:
        """Bring the history up to date, and return a line for the progress bar."""
        state, history = self.state, self.state.history
        metrics, validation = self.tally.result(), self.validate and self.validate()
        densities = {
            target.name: int(mask.count_nonzero()) / mask.numel() if mask.numel() else 1.0
            for target, mask in current_masks(targets_of(state.model))
        }
        with contextlib.nullcontext() if self.checkpoint is None else self._as_one_change():
            state.epoch, self.tally = state.epoch + 1, Tally(self.ranks)
            state.steps_per_epoch = state.steps_per_epoch or state.step
            _record(metrics, history.loss, history.accuracy)
            if validation is not None:
                _record(validation, history.validation_loss, history.validation_accuracy)
            for name, density in densities.items():
                history.density.setdefault(name, []).append(density)
            if self.best is not None:
                self.best.judge(state)
        self._call([hook.after_epoch for hook in self.hooks])
        return f"epoch {state.epoch}/{state.epochs}, {validation or metrics}"

    def _call(self, methods: list[Callable[[State], None]]) -> None:
        for method in methods:
            method(self.state)
        # They may have drawn random numbers.
        if methods and self.checkpoint is not None:
            self.position = self.feed.position()

    @contextlib.contextmanager
    def _as_one_change(self) -> Iterator[None]:
        with uninterrupted():
            self.position = None
            yield
            self.position = self.feed.position()

    def _save(self) -> None:
        if self.checkpoint is None or self.position is None:
            return
        optimizer = self.updater.optimizer.state_dict()
        states = optimizer["state"].items()
        content = {
            "settings": self.settings,
            "counters": {name: getattr(self.state, name) for name in COUNTERS},
            "history": dataclasses.asdict(self.state.history),
            "model": whole(unwrap(self.state.model).state_dict()),
            "best": whole(self.best.values) if self.best else {},
            "optimizer": optimizer | {"state": {index: whole(state) for index, state in states}},
            "sharded": {i: [key for key in state if is_sharded(state[key])] for i, state in states},
            "scaler": self.updater.scaler.state_dict(),
            "tally": self.tally.state(),
            "positions": self.ranks.collect(self.position),
        }
        write_checkpoint(content, self.checkpoint, self.ranks)

    def resume(self) -> None:
        assert self.checkpoint is not None
        model = unwrap(self.state.model)
        content = read_checkpoint(self.checkpoint, self.settings, model)
        parameters, states = self.updater.guard.parameters(), content["optimizer"]["state"]
        for index, keys in content["sharded"].items():
            states[index] = sharded_like(dict.fromkeys(keys, parameters[index]), states[index])
        self.updater.optimizer.load_state_dict(content["optimizer"])
        self.updater.scaler.load_state_dict(content["scaler"])
        self.feed.go_to(content["positions"][self.ranks.index])
        model.load_state_dict(sharded_like(model.state_dict(), content["model"]))
        if self.best is not None:
            self.best.values = sharded_like(model.state_dict(), content["best"])
        for name in COUNTERS:
            setattr(self.state, name, content["counters"][name])
        self.state.history = History(**content["history"])
        self.tally.restore(content["tally"])


def _record(metrics: Metrics, losses: list[float], accuracies: list[float]) -> None:
    losses.append(metrics.loss)
    if metrics.accuracy is not None:
        accuracies.append(metrics.accuracy)
