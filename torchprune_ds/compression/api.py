"""``compress``: its arguments, the choice between its two forms, and its one write to the model."""

import dataclasses
import math
import numbers
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._compat import unwrap
from ..channels.gating import Gating, Unsaved, check_channel_options
from ..console import progress_bar
from ..masking.base import FixedMask
from ..model.attach import attach
from ..model.patterned import PatternName
from ..model.prunable import targets_to_prune, units_to_keep, vectors_among
from ..model.replicas import Changes, Replica
from ..model.selectors import Selector
from ..model.targets import Model, Site, Target, targets_of
from ..optim.optimizer import check_rates
from ..patterns.amounts import Amount
from ..patterns.channels import CostName
from ..scoring import settle_the_rest
from ..sharding import Ranks, is_first_rank
from ..training.batches import LossFn
from ..training.checkpoint import uninterrupted
from ..training.update import check_autocast
from .blockwise import prune_by_blocks
from .calibration import divide
from .channels import ChannelStage
from .distillation import Plan
from .divergence import Outputs, kind_of_outputs
from .entries import EntryStage


class Report(NamedTuple):
    """How far the pruned model is from the dense one, on the held-out batches."""

    divergence: float
    # Before training. None under ``blockwise``, where each block has a start of its own.
    start_divergence: float | None
    # For "logits" the divergence is KL, and for "features" the relative squared error.
    outputs: Outputs
    # Zero if there was but one batch, which was then trained on too.
    held_out_batches: int

    def __str__(self) -> str:
        measure = "KL divergence" if self.outputs == "logits" else "relative squared error"
        count = self.held_out_batches
        where = f"{count} held-out batch{'es' * (count > 1)}" if count else "the only batch"
        start = self.start_divergence
        before = "" if start is None else f", from {start:.4g} before training"
        return f"{measure} from the dense model on {where}: {self.divergence:.4g}{before}"


@torch.inference_mode(False)
@torch.enable_grad()
def compress(
    model: Model,
    batches: Iterable[Any],
    amount: Amount | None = None,
    *,
    pattern: PatternName = None,
    steps: int | None = None,
    loss_fn: LossFn | None = None,
    train_weights: bool = False,
    blockwise: bool = False,
    include: Selector = None,
    exclude: Selector = None,
    cost: CostName = "parameters",
    multiple: int = 1,
    uniform: bool = False,
    held_out: Iterable[Any] | None = None,
    outputs: Outputs | None = None,
    device: torch.device | str | None = None,
    shard: Callable[[nn.Module], Any] | None = None,
    autocast: torch.dtype | None = None,
    lr: float | None = None,
    weight_lr: float | None = None,
    report: Callable[[Report], Any] | None = None,
    progress: bool = True,
) -> Model:
    """Prune a trained model in place, so that its outputs on `batches` change as little as can be.

    The model is written to once, at the end, so an error or Ctrl-C leaves it as it was.

    Args:
        model: a plain model, which may be compiled or wrapped by DDP.
        batches: tensors, dicts or ``(*inputs, target)``. They need no labels.
        amount: the fraction (float) or count (int) of the selected entries to remove.
        pattern: as for :func:`double_score`. ``"N:M"`` takes no amount.
        steps: one for each batch, by default one pass. With 0 the result is the layerwise start.
        loss_fn: train on ``loss_fn(prediction, target)``, and not on the dense outputs.
        train_weights: refit and train the surviving weights, the biases and the norms too.
        blockwise: prune one block after another, each for `steps` and by the same amount.
        include: what to prune. By default the matrices, or a language model's within its blocks.
        exclude: what to leave as it is.
        cost: with ``"channels"``, what an amount counts: ``"parameters"`` or ``"flops"``.
        multiple: with ``"channels"``, widths are multiples of this.
        uniform: with ``"channels"``, groups of one size keep one width, which a Hugging Face
            configuration can then describe.
        held_out: batches on which to judge the result. By default the first tenth, up to 8.
        outputs: ``"logits"`` are compared by KL divergence, and ``"features"`` by squared error.
            By default they are logits if the model or the labels say so.
        device: where to work, if not where the model is. The model stays in its place.
        shard: a function that applies FSDP2's ``fully_shard`` to a copy of the model.
        autocast: the dtype in which to train. It defaults to a half-precision model's own.
        lr: the scores' peak rate, as the logarithm of the factor by which a step changes an
            entry's importance. It defaults to 0.02, or 0.04 for frozen N:M.
        weight_lr: the weights' peak rate. By default each tensor's follows its size and fan-in.
        report: is called with a :class:`Report`.
        progress: show a bar, and print the report on standard error.

    Returns:
        `model`, under fixed masks.

    Example:
        >>> import torchprune_ds as tds
        >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        >>> model = compress(model, torch.randn(20, 32, 8), 0.75, progress=False)
        >>> sum(int(mask.sum()) for mask in tds.masks(model).values())
        48
    """
    plain = unwrap(model) if isinstance(model, nn.Module) else model
    targets, rest = targets_to_prune(plain, include, exclude)
    vectors = vectors_among(plain, rest, exclude) if train_weights else []
    by_channels = check_channel_options(pattern, cost, multiple, uniform)
    if by_channels and (amount is None or blockwise or shard):
        raise ValueError(
            'pattern="channels" needs an amount, and takes neither blockwise nor shard'
        )
    keep = None if by_channels else units_to_keep(targets, amount, pattern)
    _check_options(steps, outputs, autocast, lr, weight_lr)
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if blockwise and (loss_fn or shard or wrapper):
        raise ValueError("blockwise runs in one process, and its blocks have no labels for loss_fn")
    if shard and (wrapper or device):
        raise ValueError("shard decides where the work is done, so it takes no DDP or device")
    dtype = targets[0].site.weight.dtype
    sharding = _in_place(shard)
    plan = Plan(
        pattern=pattern,
        steps=0,
        loss_fn=loss_fn,
        train_weights=train_weights,
        outputs="features",
        device=None if device is None else torch.device(device),
        autocast=autocast or (dtype if dtype.itemsize == 2 else None),
        lr=lr,
        weight_lr=weight_lr,
        shard=sharding,
        parallelise=sharding if wrapper is None else _parallel_as(wrapper),
    )

    def ranks_of(replica: nn.Module) -> Ranks:
        return Ranks(wrapper or replica)

    probe = sharding(Replica(plain, None if blockwise else plan.device).module)
    ranks = ranks_of(probe)
    data = divide(plain, batches, held_out, steps, ranks)
    if outputs is None:
        with torch.no_grad():
            call = data.held_out[0]
            outputs = ranks.collect(kind_of_outputs(plain, call, call.run(probe, ranks.device)))[0]
    del probe
    one_pass = len(data.sample) if blockwise else data.length
    plan = dataclasses.replace(plan, outputs=outputs, steps=one_pass if steps is None else steps)
    with progress_bar("compressing", len(targets) + plan.steps, progress) as bar:
        common, start = (plain, targets, vectors, plan, bar), None
        if blockwise:
            end = prune_by_blocks(*common, keep, data)
        elif by_channels and amount is not None:
            gating = Gating.of(plain, data.sample[0], targets, exclude, multiple, uniform)
            budget = gating.channels.budget_for(amount, cost)
            start, end = ChannelStage(*common, gating, budget, cost).run(data, ranks_of)
            end.changes.notes["example"] = Unsaved.of(data.sample[0])
        else:
            start, end = EntryStage(*common, keep).run(data, ranks_of)
    divergence, before = end.losses[0], start.losses[0] if start else None
    if not math.isfinite(divergence):
        raise ValueError("an output on the held-out batches is NaN or infinite; check the data")
    result = Report(divergence, before, outputs, len(data.held_out) * data.is_held_out)
    if report is not None:
        report(result)
    if progress and is_first_rank():
        print(result, file=sys.stderr)
    _commit(plain, end.changes, targets + vectors if train_weights else [])
    return model


def _check_options(steps: Any, outputs: Any, autocast: Any, *rates: float | None) -> None:
    if steps is not None and (not isinstance(steps, numbers.Integral) or steps < 0):
        raise ValueError(f"steps must be an integer and not negative, got {steps!r}")
    if outputs not in (None, "logits", "features"):
        raise ValueError(f'outputs must be "logits" or "features", got {outputs!r}')
    check_autocast(autocast)
    check_rates(*rates)


def _in_place(change: Callable[[nn.Module], Any] | None) -> Callable[[nn.Module], nn.Module]:
    def apply(module: nn.Module) -> nn.Module:
        if change is not None:
            change(module)
        return module

    return apply


def _parallel_as(wrapper: DistributedDataParallel) -> Callable[[nn.Module], nn.Module]:
    # Weights that the user's own loss reaches may be out of reach of the outputs compared here.
    return lambda module: DistributedDataParallel(
        module, wrapper.device_ids, process_group=wrapper.process_group, find_unused_parameters=True
    )


def _commit(model: nn.Module, changes: Changes, trained: list[Target]) -> None:
    names = {target.name for target in trained}
    rest = [target for target in targets_of(model) if target.name not in names]
    with uninterrupted(), torch.no_grad():
        for tensor, value in changes.values.items():
            tensor.copy_(value)
        for target, bits in changes.masks:
            attach(target.sites, FixedMask(bits, target.site.weight.shape, target.name in names))
        settle_the_rest(model, trained, rest, False)
        if changes.notes:
            Site(model, "").note(**changes.notes)
