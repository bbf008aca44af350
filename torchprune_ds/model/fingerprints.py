"""Telling whether a tensor is one that was seen before, across casts and devices."""

import zlib
from typing import TypedDict

import torch
from torch import Tensor

PRECISIONS = ("float32", "float16", "bfloat16")
DTYPES: list[torch.dtype] = [getattr(torch, name) for name in PRECISIONS]


class Fingerprint(TypedDict):
    dtype: torch.dtype
    # One for each of DTYPES.
    checksums: list[int]


def bytes_of(tensor: Tensor) -> memoryview:
    """The values of a CPU tensor in flat order: its own memory, if it is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    return flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(bytearray())


def _checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    # A copy, since torch never again resizes memory that NumPy has seen, and offloaders do.
    rounded = tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
    return zlib.crc32(bytes_of(rounded))


def fingerprint_of(tensor: Tensor) -> Fingerprint:
    tensor = tensor.detach().cpu()
    return Fingerprint(dtype=tensor.dtype, checksums=[_checksum(tensor, d) for d in DTYPES])


def has_fingerprint(tensor: Tensor, fingerprint: Fingerprint) -> bool:
    """Compare at the earlier precision, or at a lower one if `tensor` has been rounded to it."""
    tensor = tensor.detach().cpu()
    earlier = fingerprint["dtype"] if fingerprint["dtype"] in DTYPES else torch.float32
    return any(
        _checksum(tensor, dtype) == expected
        and (dtype == earlier or torch.equal(tensor.to(dtype).to(tensor.dtype), tensor))
        for dtype, expected in zip(DTYPES, fingerprint["checksums"], strict=True)
    )
