"""SparseGPT (Frantar and Alistarh, ICML 2023)."""

import copy

import torch
from torch import Tensor, nn

from ..compression.layer import Layer
from ..model.patterned import PatternName
from ..model.replicas import Replica
from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..patterns.groups import Groups
from ..patterns.selection import top_k_mask
from ..training.batches import LossFn
from .calibrated import prune_in_turn
from .shared import Batches, Found

# The paper's: of the Hessian's mean diagonal, and the columns that are ranked together.
DAMPING = 0.01
COLUMNS = 128


def sparsegpt(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount | None = None,
    *,
    include: Selector = None,
    exclude: Selector = None,
    pattern: PatternName = None,
    damping: float = DAMPING,
) -> Found:
    """Prune column by column, and let the later columns make up for each one's error.

    It takes the tensors and batches that :func:`torchprune_ds.compress` does, and uses no loss.
    `amount` defaults to 0.5. The changed weights are in ``.trained``.
    """

    def rule(layer: Layer, keep: int) -> tuple[Tensor, Tensor]:
        return _sweep(layer, keep, damping)

    changes = prune_in_turn(rule, model, batches, amount, pattern, include, exclude, diagonal=False)
    trained = copy.deepcopy(Replica(model, None, changes).module)
    return Found(trained, model)


def _sweep(layer: Layer, keep: int, damping: float) -> tuple[Tensor, Tensor]:
    # A convolution's columns go tap by tap, which makes an N:M group consecutive.
    inputs, taps = layer.weight.shape[1], layer.weight.shape[2:].numel()
    order = torch.arange(inputs * taps, device=layer.weight.device).view(inputs, taps).T.flatten()
    # One column after another in memory: (groups, columns, outputs).
    weight = layer.matrices(layer.weight).mT[:, order].contiguous()
    factor, mask = (
        _inverse_factor(layer, order, damping),
        torch.empty_like(weight, dtype=torch.bool),
    )
    group = layer.pattern if isinstance(layer.pattern, Groups) else None
    width, span = len(order), COLUMNS if group is None else -(-COLUMNS // group.size) * group.size
    pivots = factor.diagonal(dim1=1, dim2=2).unsqueeze(2)
    for start in range(0, width, span):
        end = min(start + span, width)
        errors = torch.empty_like(weight[:, start:end])
        if group is None:
            count = keep * end // width - keep * start // width
            mask[:, start:end] = top_k_mask(
                (weight[:, start:end] / pivots[:, start:end]).abs(), count
            )
        for column in range(start, end):
            if group is not None and column % group.size == 0:
                members = slice(column, column + group.size)
                best = (weight[:, members] / pivots[:, members]).abs().topk(group.keep, 1).indices
                mask[:, members].fill_(False).scatter_(1, best, True)
            error = weight[:, column].masked_fill(mask[:, column], 0) / pivots[:, column]
            weight[:, column:end] -= factor[:, column, column:end, None] * error[:, None]
            errors[:, column - start] = error
        weight[:, end:] -= factor[:, start:end, end:].mT @ errors
    back = order.argsort()
    return mask[:, back].mT, (weight * mask)[:, back].mT


def _inverse_factor(layer: Layer, order: Tensor, damping: float) -> Tensor:
    """The upper Cholesky factor of the inverse Hessian."""
    if layer.gram is None or layer.gram.dim() == 2 or not layer.gram.any():
        return torch.diag_embed(1 / layer.input_norms()[:, 0, order])
    hessian = layer.gram[:, order][:, :, order]
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal += damping * diagonal.mean()
    return torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
