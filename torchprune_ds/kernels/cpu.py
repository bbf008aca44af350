"""The kernel contract on the CPU, for float32 scores: tensors in, Numba loops called."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..torch_internals import readable_address
from . import portable
from .loops import ranking, update
from .loops.scanning import KEPT
from .loops.simd import STACK
from .masker import (
    CONTIGUOUS,
    dense,
    hint_at,
    keep_bits,
    layout_of,
    masker_for,
    readable,
    signs_of,
    source_of,
)
from .threads import threads_for

__all__ = [
    "keep_bits",
    "keep_top_k",
    "masker_for",
    "score_gradient",
    "split_top_k",
    "update_scores",
]

# A `Masker` has the fast gradient, as it knows the signs of the scores already.
score_gradient = portable.score_gradient


def keep_top_k(
    values: Tensor, scores: Tensor, competitors: Tensor | None, keep: Tensor | int, signed: bool
) -> Tensor:
    if masker := masker_for(values, scores, *([] if competitors is None else [competitors])):
        return masker.mask(values, scores, competitors, int(keep), signed, None)[0]
    rivals = None if competitors is None else dense(competitors)
    flat = keep_top_k(values.contiguous(), scores.contiguous(), rivals, keep, signed)
    return portable.in_layout_of(values, flat)


def split_top_k(scores: Sequence[Tensor], keep: int, signed: bool) -> Tensor:
    # Counts do not depend on the order within a tensor, so any dense layout will do.
    tensors = [dense(tensor) for tensor in scores]
    table = np.array([(readable_address(tensor), tensor.numel(), 0, 0, 0) for tensor in tensors])
    total = sum(map(Tensor.numel, tensors))
    hint = hint_at(readable_address(tensors[0]), total)
    if not ranking.select(table, keep, signed, False, CONTIGUOUS, hint, threads_for(total)):
        raise RuntimeError(portable.NOT_FINITE)
    return torch.from_numpy(table[:, KEPT])


def update_scores(
    scores: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    average: Tensor,
    variance: Tensor,
    step: portable.ScoreStep,
    damping: portable.Damping | None,
) -> None:
    layout = layout_of(scores)
    too_narrow = damping is not None and len(damping.basis) != STACK
    if too_narrow or layout is None or layout_of(average) != layout:
        portable.update_scores(scores, grad, weight, average, variance, step, damping)
        return
    grad, weights = readable(grad, scores), (0, 0, 0.0)
    if weight is not None:
        weight = readable(weight, scores)
        signs = signs_of(weight)
        weights = signs[0] if signs else source_of(weight)
    size, rows = scores.numel(), len(variance)
    basis, shrink, image = damping or (None, None, None)
    flat_image = image
    if basis is not None and layout != CONTIGUOUS:
        # The directions are in flat order, and the loop meets a row in the order of its memory.
        basis = basis.view(STACK, *layout).mT.contiguous()
        image = None if image is None else torch.zeros_like(basis)
    tensors = scores, average, variance, basis, shrink, image
    addresses = tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    settings, threads = (*map(float, step), portable.VARIANCE_FLOOR), min(threads_for(size), rows)
    update.update_scores(
        source_of(grad), weights, addresses, (rows, size // rows), settings, threads
    )
    if image is not None and flat_image is not None and image is not flat_image:
        flat_image += image.mT.flatten(1)
    torch.autograd.graph.increment_version(scores)
