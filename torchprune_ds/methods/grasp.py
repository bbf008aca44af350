"""GraSP (Wang, Zhang and Grosse, ICLR 2020)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..model.selectors import Selector
from ..patterns.amounts import Amount
from ..patterns.selection import global_top_k_masks
from ..training.batches import LossFn, Objective
from .counts import total_kept
from .shared import (
    Batches,
    Masks,
    attach_probes,
    gradients,
    mean_gradients,
    sample,
    working_copy,
)


@torch.enable_grad()
def grasp(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    include: Selector = None,
    exclude: Selector = None,
    examples: int = 250,
    temperature: float = 200.0,
) -> Masks:
    """Keep the global top of the signed ``W · Hg``, with the outputs divided by `temperature`.

    It uses the first batches that hold `examples` examples, in training mode. The authors take 10
    to 25 of each class. For regression, pass ``temperature=1``.
    """
    twin, targets = working_copy(model, include, exclude)
    keep = total_kept(targets, amount)
    probes = attach_probes(twin.train(), targets)
    plain_loss = loss_fn or nn.functional.cross_entropy
    objective = Objective(twin, lambda output, target: plain_loss(output / temperature, target))
    data = sample(batches, objective, examples)
    gradient = mean_gradients(lambda batch: objective(batch).loss, data, probes)

    def flow(batch: Any) -> Tensor:
        live = gradients(objective(batch).loss, probes, create_graph=True)
        return torch.stack([(gradient[name] * live[name]).sum() for name in probes]).sum()

    # Fused attention and cuDNN's recurrent kernels have no second derivative.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        curvature = mean_gradients(flow, data, probes)
    return global_top_k_masks({n: p.weight * curvature[n] for n, p in probes.items()}, keep)
