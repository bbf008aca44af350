"""The optimizers and schedule that ``fit`` uses by default. docs/training.md gives reasons."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import kernels
from .damping import Damper
from .evaluation import BatchNorm
from .gradients import Rule
from .kernels.portable import ScoreStep
from .pruning.method import DoubleScorePruning
from .pruning.targets import targets_of
from .schedules import cosine_decay
from .sharding import gathered, local, sum_over_shards

# Scores move as a random walk does, so their rate is this reach over the root of the step count.
REACH = 0.012
GENTLE_REACH = 0.002
# What an epoch is taken to be if the batches have no length.
USUAL_EPOCH = 500
WEIGHT_LR = 1e-3
WARMUP = 0.1
MOMENTUM = 0.8
VARIANCE_DECAY = 0.99
# The fraction of its distance by which a score nears the threshold in a step, at the peak rate.
PULL = 1.2e-3
# Under a global amount, a tensor's rate grows as this power of how much smaller it is.
SMALL_TENSOR_BOOST = 0.4


def score_lr(steps: int, gentle: bool = False) -> float:
    return (GENTLE_REACH if gentle else REACH) / math.sqrt(steps)


class ScoreOptimizer(torch.optim.Optimizer):
    """Adam on ``|S|``, with one second moment a row and a pull toward the threshold.

    Without the pull, a score that was useful early drifts too far away ever to flip again.
    """

    def __init__(
        self, methods: list[DoubleScorePruning], lr: float | None, steps: int, normalised: bool
    ) -> None:
        warm = any(method.warm_start for method in methods)
        # BatchNorm absorbs the shift that a flip causes. Trained weights without it are fragile:
        # they need a lower rate, and damping harms them.
        self.gentle = warm and not normalised
        groups = []
        families: dict[object, list[DoubleScorePruning]] = {}
        for method in methods:
            families.setdefault(method.budget or method, []).append(method)
        for family in families.values():
            largest, centre = max(method.shape.numel() for method in family), _centre(family[0])
            for method in family:
                # At one rate, large tensors would starve small ones, the last layer above all.
                boost = max(largest / max(method.shape.numel(), 1), 1) ** SMALL_TENSOR_BOOST
                rate = (lr or score_lr(steps, self.gentle)) * boost
                # The pull would in time erase a start that is worth keeping.
                pull = {"centre": centre, "pull_per_lr": 0.0 if warm else PULL / rate}
                groups.append({"params": [method.scores], "lr": rate, **pull})
        super().__init__(groups, {})
        # By the id of the scores whose gradient is deferred: W, and what damps that gradient.
        self.weights: dict[int, Tensor] = {}
        self.dampers: dict[int, Damper] = {}

    def defer(self, method: DoubleScorePruning, weight: Tensor) -> None:
        scores = method.scores
        self.weights[id(scores)] = weight
        if scores.dim() > 1 and scores.numel() and not self.gentle:
            total = functools.partial(sum_over_shards, scores)
            self.dampers[id(scores)] = Damper(scores.shape[1:].numel(), scores.device, total)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with torch.autocast(self.param_groups[0]["params"][0].device.type, enabled=False):
            for group in self.param_groups:
                (scores,) = group["params"]
                if scores.grad is not None:
                    self._update(scores, group, self.state[scores])

    def _update(self, parameter: Any, group: dict[str, Any], state: dict[str, Any]) -> None:
        scores, grad = local(parameter), local(parameter.grad)
        if not state:
            state["step"], state["average"] = 0, torch.zeros_like(scores)
            state["variance"] = scores.new_zeros(scores.shape[:1].numel())
        count = state["step"] = state["step"] + 1
        damper = self.dampers.get(id(parameter))
        damping = None if damper is None else damper.at(count)
        rate = group["lr"] * math.sqrt(1 - VARIANCE_DECAY**count) / (1 - MOMENTUM**count)
        pull = group["pull_per_lr"] * group["lr"]
        step = ScoreStep(rate, MOMENTUM, VARIANCE_DECAY, pull, group["centre"])
        if scores.numel():
            weight = local(self.weights.get(id(parameter)))
            kernels.update_scores(
                scores, grad, weight, state["average"], state["variance"], step, damping
            )


def _centre(method: DoubleScorePruning) -> float:
    """Where the competitors lie. Under an amount any centre will do, if its tensors share it."""
    values = method.scores if method.competitors is None else method.competitors
    return float(gathered(values.detach().abs().sum())) / max(values.numel(), 1)


@contextlib.contextmanager
def deferred_gradients(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Hand dL/d(W ⊙ H) itself to the optimizer, which damps it and saves a trip to memory."""
    methods = []
    if isinstance(optimizer, ScoreOptimizer):
        for site in (target.site for target in targets_of(model)):
            if isinstance(method := site.masking, DoubleScorePruning) and not site.beneath:
                optimizer.defer(method, site.weight)
                method.rule = Rule.DEFERRED
                methods.append(method)
    try:
        yield
    finally:
        for method in methods:
            del method.rule


def default_optimizers(
    model: nn.Module, lr: float | None, weight_lr: float | None, steps: int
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
        normalised = any(isinstance(module, BatchNorm) for module in model.modules())
        optimizers.append(ScoreOptimizer(methods, lr, steps, normalised))
    if others:
        rate = weight_lr or (None if methods else lr) or WEIGHT_LR
        optimizers.append(torch.optim.Adam(others, rate, fused=True))
    return optimizers


def rate_factor(optimizer: torch.optim.Optimizer, step: int, total: int | None) -> float:
    """Linear warm-up times a decay to zero. The rate is constant until `total` is known."""
    if total is None:
        return 1.0
    progress = min(step / total, 1)
    # A mask needs longer than weights do to stop flipping.
    decay = (1 - progress) ** 2 if isinstance(optimizer, ScoreOptimizer) else cosine_decay(progress)
    return min((step + 1) / (WARMUP * total), 1) * decay
