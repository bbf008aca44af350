"""Giving a plain model's tensors other sizes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import plain_name
from ..kernels.bits import has_channels_last, in_bit_order
from .targets import derives_from, plain_modules


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, a tied one under each of its names."""
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    return {plain_name(name): tensor for name, tensor in named}


def holders_of_sizes(model: nn.Module) -> dict[str, Any]:
    """The modules by path, and a Hugging Face model's configuration."""
    config = {"config": model.config} if derives_from(model, "PreTrainedModel") else {}
    return {**plain_modules(model), **config}


@torch.no_grad()
def resize(model: nn.Module, values: Mapping[str, Tensor], sizes: Mapping[str, int]) -> None:
    """Put `values` in place of those tensors, ties and all. `sizes` are by "path.attribute"."""
    tensors, modules, replacements = stored_tensors(model), holders_of_sizes(model), {}
    for name, value in values.items():
        old = tensors[name]
        value = in_bit_order(value, has_channels_last(old))
        is_weight = isinstance(old, nn.Parameter)
        replacements[old] = nn.Parameter(value, old.requires_grad) if is_weight else value
    new = {name: replacements[old] for name, old in tensors.items() if old in replacements}
    for name, replacement in {**new, **sizes}.items():
        path, _, attribute = name.rpartition(".")
        setattr(modules[path], attribute, replacement)
