"""The optimizers and schedule that ``fit`` uses by default. docs/training.md gives reasons."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from . import kernels
from .kernels.portable import ScoreStep
from .pruning.method import DoubleScorePruning
from .pruning.targets import targets_of
from .schedules import cosine_decay
from .selection import Rule
from .sharding import gathered, local

SCORE_LR = 1.5e-4
WEIGHT_LR = 1e-3
WARMUP = 0.1
MOMENTUM = 0.7
VARIANCE_DECAY = 0.99
# The pull toward the threshold, as a fraction of the distance a step, at the peak of the schedule.
PULL = 1.5e-3


class ScoreOptimizer(torch.optim.Optimizer):
    """Adam on ``|S|`` with one second moment for each row, and a pull toward the threshold.

    Without the pull, a score that was useful early drifts too far away ever to flip again.
    """

    def __init__(self, methods: list[DoubleScorePruning], lr: float) -> None:
        centres = _centres(methods)
        groups = []
        for method in methods:
            rate = lr
            if method.budget is not None:
                # At one rate, large tensors would starve small ones, the last layer above all.
                largest = max(member.shape.numel() for member in method.budget.members)
                rate *= (largest / max(method.shape.numel(), 1)) ** (1 / 3)
            groups.append(
                {"params": [method.scores], "lr": rate, "peak": rate, "centre": centres[method]}
            )
        super().__init__(groups, {"momentum": MOMENTUM})
        # For scores whose gradient still lacks its factor W, by id.
        self.weights: dict[int, Tensor] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (parameter,) = group["params"]
            if parameter.grad is None or not local(parameter).numel():
                continue
            scores, state, beta = local(parameter), self.state[parameter], group["momentum"]
            if not state:
                state["step"] = 0
                state["variance"] = scores.new_zeros(scores.shape[:1].numel())
                state["average"] = torch.zeros_like(scores) if beta else None
            state["step"] += 1
            step = ScoreStep(
                rate=group["lr"]
                * math.sqrt(1 - VARIANCE_DECAY ** state["step"])
                / (1 - beta ** state["step"]),
                momentum=beta,
                variance_decay=VARIANCE_DECAY,
                pull=PULL * group["lr"] / group["peak"],
                centre=group["centre"],
            )
            weight, grad = self.weights.get(id(parameter)), local(parameter.grad)
            kernels.update_scores(scores, grad, weight, state["average"], state["variance"], step)


def _centres(methods: list[DoubleScorePruning]) -> dict[DoubleScorePruning, float]:
    """Where the competitors lie. Under an amount any centre will do, if its tensors share it."""

    def centre(method: DoubleScorePruning) -> float:
        source = method if method.budget is None else method.budget.members[0]
        values = source.scores if source.competitors is None else source.competitors
        return float(gathered(values.detach().abs().sum())) / max(values.numel(), 1)

    return {method: centre(method) for method in methods}


@contextlib.contextmanager
def fused_gradients(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Leave the product with W to the update, which saves the backward pass a trip to memory."""
    methods = []
    if isinstance(optimizer, ScoreOptimizer):
        for site in (target.site for target in targets_of(model)):
            if not isinstance(method := site.masking, DoubleScorePruning) or site.beneath:
                continue
            if kernels.cpu_kernels(site.weight) and site.weight.dtype == torch.float32:
                optimizer.weights[id(method.scores)] = site.weight
                method.rule = Rule.DEFERRED
                methods.append(method)
    try:
        yield
    finally:
        for method in methods:
            method.rule = Rule.MAGNITUDE


def default_optimizers(
    model: nn.Module, lr: float | None, weight_lr: float | None
) -> list[torch.optim.Optimizer]:
    """One optimizer for the scores and one for whatever else is trainable, where there are any."""
    for rate in (lr, weight_lr):
        if rate is not None and not 0 < rate < math.inf:
            raise ValueError(f"a learning rate must be positive and finite, got {rate!r}")
    methods = [
        m for m in model.modules() if isinstance(m, DoubleScorePruning) and m.scores.requires_grad
    ]
    scores = {id(method.scores) for method in methods}
    others = [p for p in model.parameters() if p.requires_grad and id(p) not in scores]
    if not methods and not others:
        raise ValueError("there is nothing to train; call torchprune_ds.double_score(model) first")
    optimizers: list[torch.optim.Optimizer] = []
    if methods:
        optimizers.append(ScoreOptimizer(methods, lr or SCORE_LR))
    if others:
        optimizers.append(
            torch.optim.Adam(
                others, weight_lr or (None if methods else lr) or WEIGHT_LR, fused=True
            )
        )
    return optimizers


def rate_factor(step: int, steps_per_epoch: int | None, epochs: int) -> float:
    """Linear warm-up times cosine decay. The rate is constant until an epoch's length is known."""
    if steps_per_epoch is None:
        return 1.0
    total = steps_per_epoch * epochs
    return min((step + 1) / (WARMUP * total), 1) * cosine_decay(step / total)
