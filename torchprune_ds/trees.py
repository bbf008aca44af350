"""Nested dicts, lists, numbers and tensors as the flat tensors that safetensors can hold."""

import json
from typing import Any

import torch
from torch import Tensor

STRUCTURE = "structure"


def to_tensors(tree: Any, label: str) -> dict[str, Tensor]:
    """Copies on the CPU, plus one that holds the rest of `tree` as JSON."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            key = str(len(tensors))
            tensors[key] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            tensors[key].copy_(value.detach())
            return {"tensor": key, "stride": value.stride()}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple | list):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(encode, value))}
        if value is None or isinstance(value, int | float | str):
            return value
        raise TypeError(
            f"{label} holds a {type(value).__name__}, which only a pickle could store; "
            "use dicts, lists, numbers, strings and tensors"
        )

    text = bytearray(json.dumps(encode(tree)).encode())
    return tensors | {STRUCTURE: torch.frombuffer(text, dtype=torch.uint8)}


def from_tensors(tensors: dict[str, Tensor]) -> Any:
    """The tree again, each tensor in its own memory format. Raises ValueError if it is damaged."""

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            tensor = tensors.pop(value["tensor"])
            layout = tensor.new_empty_strided(tensor.shape, value["stride"], device="meta")
            return torch.empty_like(layout, device="cpu").copy_(tensor)
        if "dict" in value:
            return {decode(key): decode(item) for key, item in value["dict"]}
        if "tuple" in value:
            return tuple(map(decode, value["tuple"]))
        return list(map(decode, value["list"]))

    try:
        return decode(json.loads(tensors[STRUCTURE].numpy().tobytes()))
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"its structure is damaged: {error!r}") from error
