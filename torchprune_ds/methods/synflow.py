"""SynFlow (Tanaka, Kunin, Yamins and Ganguli, NeurIPS 2020)."""

import torch
from torch import Tensor, nn

from ..devices import float64_device
from ..model.selectors import Selector
from ..patterns.amounts import Amount, check_positive
from ..training.batches import LossFn, Objective, map_tensors, prediction_of
from .counts import sizes_of, total_kept
from .shared import (
    Batches,
    Masks,
    attach_probes,
    gradients,
    sample,
    top_survivors,
    working_copy,
)


@torch.enable_grad()
def synflow(
    model: nn.Module,
    batches: Batches,
    loss_fn: LossFn | None = None,
    amount: Amount = 0.5,
    *,
    include: Selector = None,
    exclude: Selector = None,
    rounds: int = 100,
) -> Masks:
    """Prune in `rounds` by ``|W · ∂R/∂W|``, where R sums the outputs of a positive copy on ones.

    Only the shape of the first batch is used, and `loss_fn` not at all.
    """
    check_positive(rounds=rounds)
    twin, targets = working_copy(model, include, exclude)
    keep, size = total_kept(targets, amount), sum(sizes_of(targets).values())
    devices = {target.name: target.site.weight.device for target in targets}
    if (wide := float64_device(targets[0].site.weight)) != devices[targets[0].name]:
        twin.to(wide)
    for tensor in twin.double().eval().state_dict().values():
        if tensor.is_floating_point():
            tensor.abs_()
    probes = attach_probes(twin, targets)
    objective = Objective(twin, nn.functional.cross_entropy)
    ((batch, _),) = sample(batches, objective, 1)
    args, kwargs = map_tensors(_one_example_of_ones, objective.split(batch)[:2])
    masks = {name: torch.ones_like(p.weight, dtype=torch.bool) for name, p in probes.items()}
    for done in range(1, rounds + 1):
        output = prediction_of(twin(*args, **kwargs))
        flow = gradients((output if isinstance(output, Tensor) else output[0]).sum(), probes)
        scores = {name: (probe.weight * flow[name]).abs() for name, probe in probes.items()}
        masks = top_survivors(scores, masks, round(size * (keep / size) ** (done / rounds)))
        for name, probe in probes.items():
            probe.weight = probe.weight * masks[name]
    return {name: mask.to(devices[name]) for name, mask in masks.items()}


def _one_example_of_ones(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return torch.ones_like(tensor[:1] if tensor.dim() else tensor, dtype=dtype)
