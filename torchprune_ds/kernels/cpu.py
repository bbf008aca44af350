"""The kernel contract on the CPU, for float32 scores: tensors in, Numba loops called."""

import functools
from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from . import loops, portable, steps
from .portable import Allocate

# Below this, waking a second thread costs more than it saves.
PARALLEL_SIZE = 1 << 16


@functools.cache
def _usable_threads() -> int:
    """Numba shares torch's pool through OpenMP. Its other pools would compete with torch's."""
    torch_threads = torch.get_num_threads()
    available = numba.get_num_threads()
    # Starting Numba's pool resets OpenMP's thread count, which is also torch's.
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)
    return available if numba.threading_layer() == "omp" else 1


def threads_for(size: int) -> int:
    """Follow torch's count. It is 1 in a forked DataLoader worker, where OpenMP would hang."""
    usable = _usable_threads()
    if size < PARALLEL_SIZE:
        return 1
    threads = min(torch.get_num_threads(), usable)
    if threads > 1 and numba.get_num_threads() != threads:
        numba.set_num_threads(threads)
    return threads


@functools.lru_cache(maxsize=1 << 14)
def _hint(address: int, size: int) -> loops.Array:
    """Where the threshold of the scores at this address last was. Verified at every use."""
    return np.array([0, -1])


def same_dense_layout(first: Tensor, *others: Tensor) -> bool:
    """Whether a loop over memory meets the same entry of each tensor at the same time."""
    strides = first.stride()
    for other in others:
        if other.stride() != strides:
            return False
    return (
        first.is_contiguous()
        or first.is_contiguous(memory_format=torch.channels_last)
        or first.is_contiguous(memory_format=torch.channels_last_3d)
    )


def _select_in_memory_order(
    values: Tensor, scores: Tensor, competitors: Tensor | None, keep: int, signed: bool, out: Tensor
) -> int:
    address, size = scores.data_ptr(), scores.numel()
    outcome = loops.select_one(
        address,
        size,
        values.data_ptr(),
        out.data_ptr(),
        0 if competitors is None else competitors.data_ptr(),
        keep,
        signed,
        values.element_size(),
        _hint(address, size),
        threads_for(size),
    )
    if outcome == loops.NOT_FINITE:
        raise RuntimeError(portable.NOT_FINITE)
    return outcome


def keep_top_k(
    values: Tensor,
    scores: Tensor,
    competitors: Tensor | None,
    keep: Tensor | int,
    signed: bool,
    allocate: Allocate,
) -> Tensor:
    if same_dense_layout(values, scores, scores if competitors is None else competitors):
        out = allocate(values)
        outcome = _select_in_memory_order(values, scores, competitors, int(keep), signed, out)
        # Memory order matters only where it has decided a tie.
        if outcome == loops.DISTINCT or scores.is_contiguous():
            return out
    rivals = None if competitors is None else competitors.contiguous()
    flat = values.contiguous()
    out = torch.empty_like(flat)
    _select_in_memory_order(flat, scores.contiguous(), rivals, int(keep), signed, out)
    return portable.in_layout_of(values, out)


def keep_bits(values: Tensor, bits: Tensor, allocate: Allocate) -> Tensor:
    flat = values.contiguous()
    out, size = allocate(flat), flat.numel()
    addresses = flat.data_ptr(), bits.data_ptr(), out.data_ptr()
    loops.keep_bits(*addresses, size, flat.element_size(), threads_for(size))
    return portable.in_layout_of(values, out)


def split_top_k(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    # Counts do not depend on the order within a tensor, so any dense layout will do.
    dense = [tensor if same_dense_layout(tensor) else tensor.contiguous() for tensor in scores]
    table = np.array([(tensor.data_ptr(), tensor.numel(), 0, 0) for tensor in dense])
    total = sum(tensor.numel() for tensor in dense)
    counts = np.zeros(len(dense), np.int64)
    hint = _hint(dense[0].data_ptr(), total)
    if loops.select(table, counts, keep, signed, 0, hint, threads_for(total)) == loops.NOT_FINITE:
        raise RuntimeError(portable.NOT_FINITE)
    return torch.from_numpy(counts)


def score_gradient(grad: Tensor, weight: Tensor, scores: Tensor, allocate: Allocate) -> Tensor:
    if not same_dense_layout(scores):
        return portable.score_gradient(grad, weight, scores)
    grad, weight = like_scores(grad, scores), like_scores(weight, scores)
    out = allocate(scores)
    size = out.numel()
    addresses = grad.data_ptr(), weight.data_ptr(), scores.data_ptr(), out.data_ptr()
    steps.score_gradient(*addresses, size, threads_for(size))
    return out


def like_scores(tensor: Tensor, scores: Tensor) -> Tensor:
    """`tensor` in the dtype and layout of `scores`, copied only if it must be."""
    if tensor.dtype is scores.dtype and tensor.stride() == scores.stride():
        return tensor
    return torch.empty_like(scores).copy_(tensor)


def update_scores(
    scores: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    average: Tensor,
    variance: Tensor,
    step: portable.ScoreStep,
    damping: portable.Damping | None,
) -> None:
    # The loops take three directions at a time, and meet their entries in flat order.
    unusual = damping is not None and (len(damping.basis) % 3 or not scores.is_contiguous())
    if unusual or not same_dense_layout(scores, average):
        portable.update_scores(scores, grad, weight, average, variance, step, damping)
        return
    grad = like_scores(grad, scores)
    weight = None if weight is None else like_scores(weight, scores)
    tensors = scores, grad, weight, average, variance, *(damping or (None, None, None))
    addresses = tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    size = scores.numel()
    shape = len(variance), size // len(variance), 0 if damping is None else len(damping.basis)
    settings = *map(float, step), portable.VARIANCE_FLOOR
    steps.update_scores(addresses, shape, settings, threads_for(size))
    torch.autograd.graph.increment_version(scores)
