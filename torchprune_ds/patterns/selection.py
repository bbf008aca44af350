"""Masks from scores: the tie rule, and the way back to scores."""

import numbers
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from .. import kernels
from .._compat import inside_torch_func
from .entries import ENTRIES, SIGNED_ENTRIES

Key = TypeVar("Key")


def top_k_mask(scores: Tensor, k: int) -> Tensor:
    """Mark exactly the `k` largest entries. Among equals the lower flat index wins.

    Scores are compared with their signs; pass ``scores.abs()`` to rank magnitudes.

    Example:
        >>> top_k_mask(torch.tensor([1.0, -3.0, 2.0, 1.0]), 2)
        tensor([ True, False,  True, False])
    """
    (scores,) = _comparable([scores])
    _check_count(k, scores.numel())
    return selected(scores, None, int(k), signed=True)


def double_score_mask(S: Tensor, T: Tensor) -> Tensor:
    """H(S, T): of the n largest of the 2n values ``|S|, |T|``, the part that lies in `S`.

    Among equals `S` wins over `T`, and then the lower flat index.

    Example:
        >>> double_score_mask(torch.tensor([0.9, -0.8, 0.1]), torch.tensor([0.5, 0.2, 0.3]))
        tensor([ True,  True, False])
    """
    S, T = _comparable([S, T])
    check_same_shape("T", T, "S", S)
    return selected(S, T, S.numel())


def global_top_k_masks(scores: Mapping[Key, Tensor], k: int) -> dict[Key, Tensor]:
    """:func:`top_k_mask` over several tensors, as if joined in order but without joining them."""
    tensors = _comparable(list(scores.values()))
    _check_count(k, sum(tensor.numel() for tensor in tensors))
    counts = kernels.split(tensors, k, True)
    return {
        key: selected(tensor, None, count.to(tensor.device), signed=True)
        for key, tensor, count in zip(scores, tensors, counts, strict=True)
    }


def scores_for_mask(
    mask: Tensor, T: Tensor | None = None, *, margin: float = 0.1
) -> tuple[Tensor, Tensor]:
    """Scores ``(S, T)`` with ``double_score_mask(S, T) == mask``.

    With k entries kept, let p be the k-th smallest of ``|T|``. Kept entries score just above p and
    the others just below, so training can still flip any of them.

    Args:
        mask: booleans, or zeros and ones.
        T: competitors to keep as they are, finite and without a zero. By default all are 0.03.
        margin: the distance of the scores from p, as a fraction of p.

    Example:
        >>> S, T = scores_for_mask(torch.tensor([False, True, False]))
        >>> double_score_mask(S, T)
        tensor([False,  True, False])
    """
    mask = as_mask(mask, "mask")
    if not 0 <= margin <= 1:
        raise ValueError(f"margin must lie between 0 and 1, got {margin!r}")
    if T is None:
        T = torch.full(mask.shape, 0.03, dtype=torch.float32, device=mask.device)
    check_competitors(T)
    check_same_shape("T", T, "mask", mask)
    if mask.numel() == 0:
        return torch.empty_like(T), T
    sizes = T.detach().abs()
    at_or_above = top_k_mask(sizes, mask.numel() - max(int(mask.sum()), 1) + 1)
    pivot = sizes.masked_fill(~at_or_above, torch.inf).min()
    kept = (pivot * (1 + margin)).clamp(max=torch.finfo(T.dtype).max)
    dropped = torch.minimum(pivot * (1 - margin), pivot.nextafter(torch.zeros_like(pivot)))
    return torch.where(mask.to(T.device), kept, dropped), T


def selected(
    scores: Tensor, competitors: Tensor | None, keep: Tensor | int, signed: bool = False
) -> Tensor:
    """The mask itself, for arguments that have been checked."""
    pattern = SIGNED_ENTRIES if signed else ENTRIES
    return pattern.mask(scores.shape, *pattern.select(scores, competitors, keep))


def as_mask(mask: Tensor, label: str) -> Tensor:
    """`mask` as booleans. Anything but zeros and ones is refused rather than rounded."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"{label} must be a tensor, got {type(mask).__name__}")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"{label} must hold only zeros and ones")
    return mask.detach().bool()


def check_same_shape(label: str, tensor: Tensor, other_label: str, other: Tensor) -> None:
    if tensor.shape != other.shape:
        raise ValueError(
            f"the shape of {label}, {tuple(tensor.shape)}, "
            f"differs from that of {other_label}, {tuple(other.shape)}"
        )


def check_finite(label: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not tensor.isfinite().all():
        raise ValueError(f"{label} must be finite, but an entry is NaN or infinite")


def check_competitors(T: Tensor) -> None:
    _comparable([T])
    if not T.all():
        raise ValueError("T must have no zero entry, as no score can lose to a zero")


def _comparable(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Checked scores in one dtype that the kernels take. Widening a float changes no order."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"scores must be floating-point tensors, got {kind}")
        if not (torch.compiler.is_compiling() or inside_torch_func()):
            check_finite("scores", tensor)
    wide = any(tensor.dtype == torch.float64 for tensor in tensors)
    return [tensor.detach().to(torch.float64 if wide else torch.float32) for tensor in tensors]


def _check_count(k: int, size: int) -> None:
    if isinstance(k, bool) or not isinstance(k, numbers.Integral):
        raise TypeError(f"k must be an integer, got {k!r}")
    if not 0 <= k <= size:
        raise ValueError(f"k must lie between 0 and the number of scores, {size}, got {k}")
