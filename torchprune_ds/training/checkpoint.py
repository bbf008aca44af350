"""The file from which ``fit`` resumes: a tree, as docs/ticket-format.md describes."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from .. import trees
from ..files import PathLike, replacing
from ..sharding import Ranks, gathered, is_sharded, sharded_as

HEADER = {"format": "torchprune_ds.checkpoint", "version": "1"}


def check_storable(model: nn.Module) -> None:
    """Refuse now the extra state that would fail after the first epoch."""
    for key, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            trees.to_tensors(value, key)


def write_checkpoint(content: dict[str, Any], path: PathLike, ranks: Ranks) -> None:
    """Call this on every rank, with whole tensors."""
    if ranks.index == 0:
        tensors = trees.to_tensors(content, "the checkpoint")
        with replacing(path) as temporary:
            safetensors.torch.save_file(tensors, temporary, HEADER)


def read_checkpoint(path: PathLike, settings: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The content, if it is for a run with these `settings` and for this model."""

    def refuse(problem: str) -> ValueError:
        return ValueError(f"cannot resume from {path}: {problem}; delete it to start again")

    try:
        with safetensors.safe_open(path, framework="pt") as file:
            if file.metadata() != HEADER:
                raise ValueError("fit did not write it, or a later release did")
            content = trees.from_tensors({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"cannot resume from {path}: {error}; give fit another path") from error
    for name, value in settings.items():
        if content["settings"][name] != value:
            raise refuse(f"it was written with {name}={content['settings'][name]}, not {value}")
    own, saved = model.state_dict(keep_vars=True), content["model"]
    if odd := sorted(own.keys() ^ saved.keys()):
        raise refuse(f"only one of it and the model has {odd[0]}")
    for key, value in own.items():
        if isinstance(value, nn.Parameter) and value.shape != saved[key].shape:
            raise refuse(f"{key} is {tuple(saved[key].shape)} in it, not {tuple(value.shape)}")
    return content


def whole(values: dict[Any, Any]) -> dict[Any, Any]:
    return {k: gathered(v.detach()) if isinstance(v, Tensor) else v for k, v in values.items()}


def sharded_like(own: dict[Any, Any], values: dict[Any, Any]) -> dict[Any, Any]:
    """`values`, each sharded if the one under its key in `own` is."""
    return {k: sharded_as(own[k], v) if is_sharded(own.get(k)) else v for k, v in values.items()}  # type: ignore[arg-type]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it never meets half an update."""
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(
        signal.SIGINT
    ):
        yield
        return
    caught = []
    previous = signal.signal(signal.SIGINT, lambda *_: caught.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if caught:
        signal.raise_signal(signal.SIGINT)
