"""Telling whether a tensor is the one that a ticket was found in, across casts and devices."""

import zlib

import torch
from torch import Tensor, nn

from ..model.export import plain_state
from .file import PRECISIONS, TensorEntry, bytes_of

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in PRECISIONS]


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The plain model's state, with a tied tensor only under its first key."""
    first_keys: dict[int, str] = {}
    state = plain_state(model)
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise TypeError(f"{key} is not a dense tensor, so a ticket cannot describe this model")
        if value.is_meta:
            raise ValueError(f"{key} is on the meta device; call model.to_empty first")
        first_keys.setdefault(id(value), key)
    return {key: state[key] for key in first_keys.values()}


def fingerprint(tensor: Tensor, dtype: torch.dtype) -> int:
    rounded = tensor.detach().to(dtype) if tensor.is_floating_point() else tensor
    return zlib.crc32(bytes_of(rounded.cpu().contiguous()))


def has_fingerprint(tensor: Tensor, entry: TensorEntry) -> bool:
    """Compare at the ticket's precision, or at a lower one if `tensor` has been rounded to it."""
    assert entry.fingerprints is not None
    saved = entry.dtype if entry.dtype in DTYPES else torch.float32
    return any(
        fingerprint(tensor, dtype) == expected
        and (dtype == saved or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor))
        for dtype, expected in zip(DTYPES, entry.fingerprints, strict=True)
    )
