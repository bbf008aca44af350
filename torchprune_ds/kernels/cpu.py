"""The kernel contract on the CPU: checks the tensors, and calls the Numba loops on their memory."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import portable
from .bits import has_channels_last, in_bit_order, in_layout_of, row_bytes
from .contract import NOT_FINITE, VARIANCE_FLOOR, Count, Damping, ScoreStep
from .loops import Array, groups, masking, ranking, update
from .loops.scanning import KEPT
from .loops.simd import CACHE_LINE
from .threads import threads_for

# From this many bytes on, NumPy asks Linux for huge pages.
HUGE = 1 << 22


@functools.lru_cache(maxsize=1 << 14)
def _hint(address: int, size: int) -> Array:
    """Where the threshold of the scores at this address last was. Verified at every use."""
    return np.array([0, -1])


def _address(tensor: Tensor, entries: int) -> int:
    """The loops trust the address, and read this many entries from it."""
    address = tensor.data_ptr()
    if not tensor.is_cpu or tensor.numel() < entries or (entries and not address):
        raise RuntimeError(
            "a masked tensor and its mask must have one size and device, and storage that has not "
            f"been freed; expected {entries} entries on cpu, "
            f"got {tensor.numel() if address else 0} on {tensor.device}"
        )
    return address


def _empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Touching fresh pages of the usual size costs more than masking. `like` must be dense."""
    size = like.numel() * dtype.itemsize
    if size < HUGE:
        return torch.empty_like(like, dtype=dtype)
    block = np.empty(size + CACHE_LINE, np.uint8)
    storage = torch.from_numpy(block[-block.ctypes.data % CACHE_LINE :][:size]).untyped_storage()
    return like.new_empty(0, dtype=dtype).set_(storage, 0, like.shape, like.stride())


def select(
    scores: Tensor, competitors: Tensor | None, keep: Count, signed: bool, channels_last: bool
) -> Tensor:
    if scores.dtype is not torch.float32:
        return portable.select(scores, competitors, keep, signed, channels_last)
    scores, size, rivals = in_bit_order(scores, channels_last), scores.numel(), 0
    if competitors is not None:
        # Their order changes no mask, so any dense layout will do.
        competitors = in_bit_order(competitors.float(), has_channels_last(competitors))
        rivals = _address(competitors, size)
    address = _address(scores, size)
    channels, pixels = (scores.shape[1], scores.shape[2:].numel()) if channels_last else (1, 1)
    selection = scores.new_empty(2 * row_bytes(size), dtype=torch.uint8)
    arguments = (
        address,
        rivals,
        _address(selection, size >> 3),
        size,
        int(keep),
        signed,
        channels,
        pixels,
    )
    if not ranking.select_one(*arguments, _hint(address, size), threads_for(size)):
        raise RuntimeError(NOT_FINITE)
    return selection


def select_in_groups(
    scores: Tensor, keep: int, size: int, axis: int, channels_last: bool
) -> Tensor:
    if scores.dtype is not torch.float32 or not scores.numel():
        return portable.select_in_groups(scores, keep, size, axis, channels_last)
    scores, total = in_bit_order(scores, channels_last), scores.numel()
    selection = scores.new_empty(2 * row_bytes(total), dtype=torch.uint8)
    layout = _address(scores, total), total, size, scores.stride(axis)
    if not groups.select_in_groups(layout, keep, selection.data_ptr(), threads_for(total)):
        raise RuntimeError(NOT_FINITE)
    return selection


def split(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    if any(tensor.dtype is not torch.float32 for tensor in scores):
        return portable.split(scores, keep, signed)
    tensors = [in_bit_order(tensor, has_channels_last(tensor)) for tensor in scores]
    sizes = [tensor.numel() for tensor in tensors]
    table = np.zeros((len(sizes), KEPT + 1), np.int64)
    table[:, 0], table[:, 1] = list(map(_address, tensors, sizes)), sizes
    hint = _hint(tensors[0].data_ptr(), sum(sizes))
    if not ranking.select(table, keep, signed, 1, 1, hint, threads_for(sum(sizes))):
        raise RuntimeError(NOT_FINITE)
    return torch.from_numpy(table[:, KEPT].copy())


def apply(values: Tensor, bits: Tensor, channels_last: bool) -> Tensor:
    source, size, bits = in_bit_order(values, channels_last), values.numel(), bits.contiguous()
    out = _empty_like(source, source.dtype)
    addresses = _address(source, size), _address(bits, (size + 7) // 8), _address(out, size)
    masking.keep_bits(*addresses, source.element_size(), size, threads_for(size))
    return out if source is values else in_layout_of(values, out)


def score_gradient(grad: Tensor, weight: Tensor, selection: Tensor, channels_last: bool) -> Tensor:
    if grad.dtype is not torch.bfloat16 or weight.dtype is not torch.bfloat16:
        grad, weight = grad.float(), weight.float()
    grad, weight = in_bit_order(grad, channels_last), in_bit_order(weight, channels_last)
    size, out = grad.numel(), _empty_like(grad, torch.float32)
    signs = _address(selection, 2 * row_bytes(size)) + row_bytes(size)
    addresses = _address(grad, size), _address(weight, size), signs, _address(out, size)
    masking.multiply(*addresses, grad.element_size(), size, threads_for(size))
    return out


def update_scores(
    scores: Tensor,
    grad: Tensor,
    average: Tensor | None,
    variance: Tensor,
    step: ScoreStep,
    damping: Damping | None,
) -> None:
    size, rows, last = scores.numel(), variance.numel(), has_channels_last(scores)
    by_row = scores.is_contiguous() or (last and variance.dim() == 1)
    # With a variance for each entry, any order of memory will do that the two share.
    if variance.shape == scores.shape and scores.dim() > 1:
        by_row = variance.stride() == scores.stride() and (by_row or last)
    by_column = not by_row and scores.dim() == variance.dim() + 1 and scores.mT.is_contiguous()
    if not (by_row or by_column) or (average is not None and average.stride() != scores.stride()):
        portable.update_scores(scores, grad, average, variance, step, damping)
        return
    if by_column and damping is not None:
        grad = portable.damped(scores, grad, damping)
    grad, width, threads = in_layout_of(scores, grad), size // rows, threads_for(size)
    tensors = (0 if t is None else _address(t, size) for t in (scores, grad, average))
    adam = (*tensors, variance.data_ptr()), (*map(float, step), VARIANCE_FLOOR)
    if by_column:
        outputs = variance.shape[-1]
        update.update_columns(adam, (rows // outputs, width, outputs), threads)
    elif damping is None and width == 1:
        update.update_entries(adam, size, threads)
    elif damping is None:
        update.update_rows(adam, (0, 0, 0, 0, 0.0), 0, (rows, width), threads)
    else:
        weight, _, basis, _, products = damping
        weight = in_layout_of(scores, weight.float())
        if last:
            # The directions are in flat order, and the loop meets a row in the order of memory.
            basis = in_bit_order(basis.view(-1, *scores.shape[1:]), last)
            products = None if products is None else torch.zeros_like(basis)
        given = _address(weight, size), basis.data_ptr(), damping.shrink.data_ptr(), len(basis)
        observed = 0 if products is None else products.data_ptr()
        update.update_rows(adam, (*given, damping.floor), observed, (rows, width), threads)
        if last and damping.products is not None and products is not None:
            damping.products.add_(products.flatten(1))
    torch.autograd.graph.increment_version(scores)
