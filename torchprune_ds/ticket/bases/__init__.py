"""The pretrained model that a ticket is for: naming it, and building it from that name.

Each library has a module with ``describe`` and ``build``. Neither library is imported
unless a model or a ticket needs it.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import unwrap
from ..file import Base
from . import hugging_face, timm

LIBRARIES = {"transformers": hugging_face, "timm": timm}
# Not a seed that anyone would choose, so that no layer is drawn the same by chance.
UNUSUAL_SEED = 0x7D5_BA5E


def describe(model: nn.Module) -> Base | None:
    return hugging_face.describe(unwrap(model)) or timm.describe(unwrap(model))


def build(base: Base, **options: Any) -> nn.Module:
    """The base model, in eval mode. Torch's generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(UNUSUAL_SEED)
        return LIBRARIES[base.library].build(base, **options).eval()


def local_copies(base: Base) -> Iterator[tuple[Base, dict[str, Tensor]]]:
    """Each revision of `base` that is on this machine, with its tensors. Nothing is fetched."""
    for revision, folder in _folders(base.name):
        try:
            with torch.device("cpu"):
                model = build(dataclasses.replace(base, name=str(folder), revision=None))
        except Exception:
            # It is incomplete, or holds only a pickle, or is for a class of the user's. The
            # libraries raise many kinds of error for these, and none may cost the user a ticket.
            continue
        yield dataclasses.replace(base, revision=revision), model.state_dict()


def _folders(name: str | None) -> list[tuple[str | None, Path]]:
    if name is None or Path(name).is_dir():
        return [] if name is None else [(None, Path(name))]
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    snapshots = sorted(repository.glob("snapshots/*"), key=lambda folder: -folder.stat().st_mtime)
    return [(folder.name, folder) for folder in snapshots]
