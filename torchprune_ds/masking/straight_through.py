"""W ⊙ H under autograd: straight through a learned mask, and plainly through a constant one."""

from typing import Any

import torch
from torch import Tensor

from .._compat import inside_torch_func
from ..kernels.bits import with_signs
from ..patterns.base import Pattern
from ..patterns.entries import ENTRIES


class StraightThrough(torch.autograd.Function):
    """Applies a selection. Backward, H is treated as if it were ``|S|``, or `S` where signed."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        scores: Tensor | None,
        bits: Tensor,
        channels_last: bool,
        pattern: Pattern,
    ) -> Tensor:
        ctx.save_for_backward(None if scores is None else weight, bits)
        ctx.channels_last, ctx.pattern = channels_last, pattern
        return pattern.apply(weight, bits, channels_last)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, bits), last, pattern = ctx.saved_tensors, ctx.channels_last, ctx.pattern
        grad = grad.to_dense() if grad.is_sparse else grad
        for_weight, for_scores = ctx.needs_input_grad[:2]
        # Kernels have no derivative, and the base class's plain torch has.
        kind = Pattern if torch.is_grad_enabled() else type(pattern)
        weight_grad = kind.apply(pattern, grad, bits, last) if for_weight else None
        score_grad = kind.score_gradient(pattern, grad, weight, bits, last) if for_scores else None
        return weight_grad, score_grad, None, None, None


def apply_selection(
    weight: Tensor, scores: Tensor | None, bits: Tensor, channels_last: bool, pattern: Pattern
) -> Tensor:
    """W ⊙ H, with ``dL/dS = dL/d(W ⊙ H) ⊙ W ⊙ sign(S)`` and sign(0) = +1."""
    if not inside_torch_func():
        return StraightThrough.apply(weight, scores, bits, channels_last, pattern)
    # Transforms can derive all that they need from plain torch, and a term that is always zero.
    masked = torch.where(pattern.mask(weight.shape, bits, channels_last), weight, 0)
    if scores is None:
        return masked
    zero = with_signs(scores - scores.detach(), bits, channels_last)
    return masked + (weight * pattern.expand(zero, weight.shape)).to(weight.dtype)


def straight_through(
    weight: Tensor,
    scores: Tensor,
    competitors: Tensor | None,
    keep: Tensor | int,
    pattern: Pattern = ENTRIES,
) -> Tensor:
    """:func:`apply_selection` for the units among the `keep` largest."""
    return apply_selection(weight, scores, *pattern.select(scores, competitors, keep), pattern)


def is_straight_through(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn.name().startswith(StraightThrough.__name__)
