"""From a ticket alone to a model."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from torch import nn

from ..architectures import build_model
from ..files import PathLike
from ..patterns.amounts import check_positive
from . import bases
from .file import FILE_NAME, Ticket, TicketError, read_ticket
from .load import apply_ticket


def from_ticket(
    source: PathLike, *, revision: str | None = None, base: PathLike | None = None, **options: Any
) -> nn.Module:
    """Build the model that a ticket was made for, load the ticket, and return it in eval mode.

    The ticket must come from a model of transformers or timm, or from ``torchprune-ds extract``.
    No code is fetched, and no pickle is opened. For any other model, use :func:`load_ticket`.

    Args:
        source: a ticket file, or a folder or Hub repository that holds ``ticket.safetensors``.
        revision: of that repository.
        base: the base model's folder or Hub name, if it is no longer where the ticket says.
        **options: for ``from_pretrained`` or ``timm.create_model``, such as ``dtype``.

    Raises:
        TicketError: if the ticket is damaged, names no model, or does not fit the one it names.
    """
    ticket = read_ticket(_locate(os.fspath(source), revision))
    if ticket.base is None:
        return apply_ticket(_extracted_model(ticket, source), ticket).eval()
    if base is not None:
        ticket.base = dataclasses.replace(ticket.base, name=os.fspath(base), revision=None)
    if ticket.base.name is None and ticket.needs_base:
        raise TicketError(
            f"{source} is for weights that have no name or folder; pass base=, or build the model "
            "yourself and call torchprune_ds.load_ticket"
        )
    name = ticket.base.name
    if name is not None and Path(name).is_absolute() and not Path(name).is_dir():
        raise FileNotFoundError(f"the base model is not at {name}; pass its new place as base=")
    return apply_ticket(bases.build(ticket.base, **options), ticket)


def _locate(source: str, revision: str | None) -> Path:
    path = Path(source)
    # A mistyped path is not sent to the Hub.
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and not path.parent.is_dir()
    if path.exists() or path.suffix == ".safetensors" or not (is_hub_name or revision):
        return path
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source, FILE_NAME, revision=revision))


def _extracted_model(ticket: Ticket, source: PathLike) -> nn.Module:
    try:
        shape = {key: ticket.metadata["preprocessing"][key] for key in ("channels", "size")}
        check_positive(**shape)
        classes = len(ticket.metadata["classes"])
        return build_model(str(ticket.metadata["model"]), classes=classes, **shape)
    except (KeyError, TypeError) as error:
        raise TicketError(
            f"{source} does not name its model; build that, and call torchprune_ds.load_ticket"
        ) from error
