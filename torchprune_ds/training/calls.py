"""Batches, with or without labels, as calls of a model."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .batches import TARGET_KEYS, map_tensors

# Hugging Face's label for a position that has none.
NO_LABEL = -100


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    # For each padded sequence among the inputs, which of its (example, position)s are real.
    real: list[Tensor]

    def to(self, device: torch.device) -> "Call":
        return Call(*(copied_to(part, device) for part in self))

    def run(self, model: nn.Module, device: torch.device) -> Any:
        """The model gets copies, since it may write into its inputs."""
        return model(*copied_to(self.args, device), **copied_to(self.kwargs, device))

    def without_padding(self, tensor: Tensor) -> Tensor:
        """The real positions of a tensor that has one row for each, or else all of it."""
        fitting = [
            real.to(tensor.device).view(tensor.shape[:-1])
            for real in self.real
            if tensor.shape[:-1] in (real.shape, (real.numel(),)) and not real.all()
        ]
        return tensor[torch.stack(fitting).all(0)] if fitting else tensor


def copied_to(tree: Any, device: torch.device | None) -> Any:
    """Containers keep their classes, such as Hugging Face's outputs."""
    return copy.deepcopy(tree, {id(t): t.detach().to(device, copy=True) for t in tensors_in(tree)})


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def call_for(model: nn.Module, batch: Any) -> Call:
    """As for ``fit``, except that a batch may be a bare tensor and need have no target."""
    signature = inspect.signature(model.forward)
    if isinstance(batch, Tensor):
        batch = (batch,)
    if isinstance(batch, Mapping):
        inputs, key = dict(batch), next((key for key in TARGET_KEYS if key in batch), "")
        # A decoder's inputs are made from the labels.
        decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        target = inputs.get(key) if decodes else inputs.pop(key, None)
        return _named_call(signature, inputs, target)
    if not isinstance(batch, tuple | list) or not batch:
        raise TypeError(
            f"a batch must be a tensor, (inputs, target) or a dict, got {type(batch).__name__}; "
            "pass an iterable of batches, such as a DataLoader"
        )
    required = sum(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in signature.parameters.values()
    )
    args, target = (batch, None) if len(batch) <= max(required, 1) else (batch[:-1], batch[-1])
    if len(args) == 1 and isinstance(args[0], Mapping):
        return _named_call(signature, dict(args[0]), target)
    named = dict(zip(signature.parameters, args, strict=False))
    return Call(tuple(args), {}, target, _real_positions(named))


def _named_call(signature: inspect.Signature, inputs: dict[str, Any], target: Any) -> Call:
    if len(inputs) == 1 and not inputs.keys() <= signature.parameters.keys():
        return Call(tuple(inputs.values()), {}, target, [])
    return Call((), inputs, target, _real_positions(inputs))


def _real_positions(inputs: dict[str, Any]) -> list[Tensor]:
    real = []
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.dim() == 2:
            if name.endswith("attention_mask"):
                real.append(value != 0)
            elif name.endswith("padding_mask"):
                real.append(value == 0)
            elif name == "labels":
                real.append(value != NO_LABEL)
    return real
