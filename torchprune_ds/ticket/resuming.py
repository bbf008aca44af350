"""What training needs beside a ticket in order to go on exactly, with no frozen weight in it."""

from typing import Any

import safetensors.torch
import torch
from torch import nn

from .. import trees
from ..files import PathLike, replacing
from ..masking.learned import LearnedMask
from ..masking.starts import default_competitors
from ..model.weights import draw
from .file import Ticket, TicketError
from .load import check_fit
from .state import split_state


def save_training_state(model: nn.Module, ticket: Ticket, path: PathLike) -> None:
    """The state dict, less the default competitors and what `ticket` takes from a base or seed."""
    tensors, _ = split_state(model)
    known = {id(tensors[entry.name]) for entry in ticket.tensors if entry.data is None}
    for rivals in _competitors(model).values():
        if torch.equal(rivals, default_competitors(rivals)):
            known.add(id(rivals))
    state = model.state_dict(keep_vars=True)
    needed = {key: value for key, value in state.items() if id(value) not in known}
    with replacing(path) as temporary:
        safetensors.torch.save_file(trees.to_tensors(needed, "the state dict"), temporary)


@torch.no_grad()
def load_training_state(model: nn.Module, ticket: Ticket, path: PathLike) -> None:
    check_fit(model, ticket)
    try:
        state: dict[str, Any] = trees.from_tensors(safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, ValueError) as error:
        raise TicketError(f"{path} is damaged: {error}") from error
    for key, rivals in _competitors(model).items():
        if key not in state:
            state[key] = default_competitors(rivals)
    tensors, _ = split_state(model)
    elsewhere = [entry for entry in ticket.tensors if entry.data is None]
    known, own = {id(tensors[entry.name]) for entry in elsewhere}, model.state_dict(keep_vars=True)
    if odd := sorted(state.keys() ^ {key for key, value in own.items() if id(value) not in known}):
        raise TicketError(f"only one of {path} and the model has {odd[0]}; mask it as you did then")
    for entry in elsewhere:
        if entry.recipe is not None:
            tensors[entry.name].copy_(draw(entry.recipe, entry.shape).to(entry.dtype))
    model.load_state_dict(state, strict=False)


def _competitors(model: nn.Module) -> dict[str, nn.Parameter]:
    return {
        f"{path}.competitors": mask.competitors
        for path, mask in model.named_modules(remove_duplicate=False)
        if isinstance(mask, LearnedMask) and mask.competitors is not None
    }
