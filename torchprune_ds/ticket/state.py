"""What a ticket describes: the plain model's tensors, and its modules' extra state."""

from typing import Any

import torch
from torch import Tensor, nn

from ..model.export import plain_state
from ..model.targets import plain_modules
from .file import is_extra_state


def split_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, a tied one only under its first key, and what ``get_extra_state`` gives."""
    first_keys: dict[int, str] = {}
    state, extras = plain_state(model), {}
    for key, value in state.items():
        if is_extra_state(key):
            extras[key] = value
        elif not isinstance(value, Tensor) or value.layout != torch.strided:
            raise TypeError(f"{key} is not a dense tensor, so a ticket cannot describe this model")
        elif value.is_meta:
            raise ValueError(f"{key} is on the meta device; call model.to_empty first")
        else:
            first_keys.setdefault(id(value), key)
    return {key: state[key] for key in first_keys.values()}, extras


def set_extras(model: nn.Module, extras: dict[str, Any]) -> None:
    modules = plain_modules(model)
    for key, value in extras.items():
        modules[key.rpartition(".")[0]].set_extra_state(value)
