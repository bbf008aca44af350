"""Masks at one bit an entry, in plain torch."""

import torch
from torch import Tensor

from .._compat import inside_torch_func

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
SAME_SIZE_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def row_bytes(size: int) -> int:
    """The length of each row of a selection: whole words of 64 bits."""
    return (size + 63) // 64 * 8


def has_channels_last(tensor: Tensor) -> bool:
    """Whether bits should follow that format. Ties in it are ranked by a 30-bit position."""
    # Under vmap, torch cannot tell.
    if tensor.is_contiguous() or tensor.dim() not in CHANNELS_LAST or inside_torch_func():
        return False
    return (
        tensor.is_contiguous(memory_format=CHANNELS_LAST[tensor.dim()]) and tensor.numel() < 2**30
    )


def in_bit_order(tensor: Tensor, channels_last: bool) -> Tensor:
    """`tensor`, or a copy if its memory does not hold the entries in the order of the bits."""
    if channels_last:
        return tensor.contiguous(memory_format=CHANNELS_LAST[tensor.dim()])
    return tensor.contiguous()


def in_layout_of(values: Tensor, result: Tensor) -> Tensor:
    """`result` in the memory format of `values`, which convolutions follow."""
    return result if result.stride() == values.stride() else torch.empty_like(values).copy_(result)


def _place_values(device: torch.device) -> Tensor:
    return (1 << torch.arange(8, device=device)).to(torch.uint8)


def pack_bits(mask: Tensor) -> Tensor:
    """Eight entries a byte in flat order, the first in the lowest bit."""
    padded = torch.nn.functional.pad(mask.reshape(-1), (0, -mask.numel() % 8))
    return (padded.view(-1, 8) * _place_values(mask.device)).sum(1, dtype=torch.uint8)


def pack_selection(kept: Tensor, negative: Tensor, channels_last: bool) -> Tensor:
    rows = torch.stack([m.movedim(1, -1) if channels_last else m for m in (kept, negative)])
    return pack_bits(torch.nn.functional.pad(rows.reshape(2, -1), (0, -kept.numel() % 64)))


def unpack_bits(bits: Tensor, shape: torch.Size, channels_last: bool = False) -> Tensor:
    size = shape.numel()
    flags = (bits[: (size + 7) // 8, None] & _place_values(bits.device)).bool().view(-1)[:size]
    if channels_last:
        return flags.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return flags.view(shape)


def with_signs(values: Tensor, selection: Tensor, channels_last: bool) -> Tensor:
    """`values`, negated where the second row of `selection` is set."""
    negative = unpack_bits(selection[len(selection) // 2 :], values.shape, channels_last)
    return torch.where(negative, -values, values)


def masked_by(values: Tensor, mask: Tensor) -> Tensor:
    """The result has the layout of `values`, and +0 for a dropped entry."""
    return values.clone().masked_fill_(~mask, 0)
