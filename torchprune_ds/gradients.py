"""W ⊙ H under autograd: straight through a learned mask, and plainly through a constant one."""

import enum
from typing import Any

import torch
from torch import Tensor

from . import kernels
from .kernels.memory import Recycler, Workspace, is_temporary
from .kernels.portable import in_layout_of, masked_by, unpack_bits
from .selection import check_same_shape, selected
from .torch_internals import address_of, apply_directly, is_plain_eager, keeps_graph, references


class Rule(enum.IntEnum):
    """How scores are ranked, and which gradient they get."""

    MAGNITUDE = 0
    SIGNED = 1
    # By magnitude, but the scores get dL/d(W ⊙ H), and their optimizer does the rest.
    DEFERRED = 2


class _StraightThrough(torch.autograd.Function):
    """W ⊙ H forward. Backward, H is treated as if it were ``|S|``, or as `S` where signed."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        weight: Tensor, scores: Tensor, competitors: Tensor | None, keep: Any, rule: Rule
    ) -> Tensor:
        return kernels.keep_top_k(weight, scores, competitors, keep, rule == Rule.SIGNED)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save_for_backward(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad), None, None, None


def _save_for_backward(
    ctx: Any, weight: Tensor, scores: Tensor, competitors: Tensor | None, keep: Any, rule: Rule
) -> None:
    ctx.rule, ctx.signed = rule, rule == Rule.SIGNED
    ctx.keep = None if isinstance(keep, Tensor) else keep
    # A weight's gradient needs the mask. Selecting again is cheaper than storing it.
    counted = keep if ctx.keep is None and ctx.needs_input_grad[0] else None
    ctx.save_for_backward(weight, scores, competitors, counted)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    weight, scores, competitors, counted = ctx.saved_tensors
    dense = grad.to_dense() if grad.is_sparse else grad
    weight_grad = score_grad = None
    if ctx.needs_input_grad[0]:
        keep = ctx.keep if counted is None else counted
        weight_grad = straight_through(dense, scores.detach(), competitors, keep, ctx.rule)
    if ctx.needs_input_grad[1]:
        score_grad = _score_gradient(dense, weight, scores, ctx.rule)
    return weight_grad, score_grad


def _score_gradient(grad: Tensor, weight: Tensor, scores: Tensor, rule: Rule) -> Tensor:
    if rule == Rule.DEFERRED:
        return grad
    return kernels.score_gradient(grad, weight, scores.abs() if rule == Rule.SIGNED else scores)


class _StraightThroughBothModes(_StraightThrough):
    """Adds forward-mode differentiation, which ``torch.compile`` refuses to trace."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _save_for_backward(ctx, *inputs)
        weight, scores, competitors, keep, _ = inputs
        saved = weight, scores, competitors, keep if isinstance(keep, Tensor) else None
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def jvp(ctx: Any, weight_tangent: Tensor, score_tangent: Tensor, *_: Any) -> Tensor:
        weight, scores, competitors, counted = ctx.saved_tensors
        keep = ctx.keep if counted is None else counted
        signs = scores.abs() if ctx.signed else scores
        through_mask = kernels.score_gradient(score_tangent, weight, signs).to(weight.dtype)
        return through_mask + weight_tangent * selected(scores, competitors, keep, ctx.signed)


class _StraightThroughEagerly(torch.autograd.Function):
    """The same without ``setup_context``, for which torch does more work than for a small mask."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        weight, scores, competitors, keep, _ = inputs
        _save_for_backward(ctx, *inputs)
        return kernels.keep_top_k_eagerly(weight, scores, competitors, keep, ctx.signed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad), None, None, None


class _StraightThroughOnCpu(torch.autograd.Function):
    """Puts a finished selection into the graph. Its bits spare the backward pass a read of S."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, scores: Tensor, competitors: Any, selection: list[Any]
    ) -> Tensor:
        # The same as the others save, since a checkpoint may be recomputed by one of them.
        ctx.save_for_backward(weight, scores, competitors)
        ctx.selection = selection
        return selection.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scores, _ = ctx.saved_tensors
        masker, recycler, rule, bits, signs = ctx.selection
        eager = is_plain_eager()
        if eager and not keeps_graph():
            # As autograd does with saved tensors, or a list of old losses would hold every mask.
            ctx.selection.clear()
        for_weight, for_scores, _, _ = ctx.needs_input_grad
        weight_grad = score_grad = None
        # Only plain torch operations can be traced, or differentiated again.
        if torch.is_grad_enabled() or not (eager and address_of(grad)):
            dense = grad.to_dense() if grad.is_sparse else grad
            weight_grad = masked_by(dense, masker.unpacked(bits)) if for_weight else None
            score_grad = _score_gradient(dense, weight, scores, rule) if for_scores else None
            return weight_grad, score_grad, None, None
        spare = masker.recycles and is_temporary(references(grad), grad)
        if for_weight:
            weight_grad = masker.weight_gradient(grad, bits)
        if for_scores and rule is Rule.DEFERRED:
            score_grad = recycler.adopt(grad) if spare and recycler else grad
        elif for_scores:
            score_grad = masker.score_gradient(grad, weight, bits, signs, recycler, spare)
        return weight_grad, score_grad, None, None


_straight_through_eagerly = apply_directly(_StraightThroughEagerly)
_straight_through_on_cpu = apply_directly(_StraightThroughOnCpu)


def straight_through(
    weight: Tensor,
    scores: Tensor,
    competitors: Tensor | None,
    keep: Tensor | int,
    rule: Rule = Rule.MAGNITUDE,
    workspace: Workspace | None = None,
) -> Tensor:
    """W ⊙ H, with ``dL/dS = dL/d(W ⊙ H) ⊙ W ⊙ sign(S)`` and sign(0) = +1."""
    tensors = (weight, scores) if competitors is None else (weight, scores, competitors)
    if not is_plain_eager():
        _check_shapes(*tensors)
        function = _StraightThrough if torch.compiler.is_compiling() else _StraightThroughBothModes
        return function.apply(weight, scores, competitors, keep, rule)
    workspace = workspace or Workspace()
    masker = workspace.masker
    if not (
        masker and kernels.is_automatic() and masker.arity == len(tensors) and masker.fits(*tensors)
    ):
        _check_shapes(*tensors)
        masker = workspace.masker = kernels.cpu_masker(*tensors)
        if masker is None:
            workspace.release()
            return _straight_through_eagerly(weight, scores, competitors, keep, rule)
    recycler = workspace.recycler_for(scores) if masker.recycles else None
    signed = rule is Rule.SIGNED
    out, bits, signs = masker.mask(weight, scores, competitors, int(keep), signed, recycler)
    selection = [masker, recycler, rule, bits, signs, out]
    return _straight_through_on_cpu(weight, scores, competitors, selection)


def _check_shapes(weight: Tensor, scores: Tensor, competitors: Tensor | None = None) -> None:
    """The kernels trust these sizes when they read memory."""
    check_same_shape("the weight", weight, "its scores", scores)
    if competitors is not None:
        check_same_shape("competitors", competitors, "scores", scores)


class _KeepBits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, bits: Tensor, recycler: Any, done: list[Any]) -> Tensor:
        ctx.bits, ctx.recycler = bits, recycler
        return done.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dense = grad.to_dense() if grad.is_sparse else grad
        return _keep_bits(dense, ctx.bits, ctx.recycler), None, None, None


_keep_bits_eagerly = apply_directly(_KeepBits)


def keep_bits(weight: Tensor, bits: Tensor, workspace: Workspace | None = None) -> Tensor:
    """W ⊙ H for a constant H, as ``pack_bits`` packs it."""
    recycler = workspace.recycler_for(weight) if workspace and is_plain_eager() else None
    return _keep_bits(weight, bits, recycler)


def _keep_bits(weight: Tensor, bits: Tensor, recycler: Recycler | None) -> Tensor:
    cpu = is_plain_eager() and kernels.cpu_kernels(weight, bits)
    if not cpu or 8 * bits.nbytes < weight.numel():
        return masked_by(weight, unpack_bits(bits, weight.shape))
    flat = weight if weight.is_contiguous() else weight.detach().contiguous()
    out = in_layout_of(weight, cpu.keep_bits(flat, bits.contiguous().numpy(), recycler))
    return _keep_bits_eagerly(weight, bits, recycler, [out])


def is_straight_through(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn.name().startswith(
        _StraightThrough.__name__
    )
