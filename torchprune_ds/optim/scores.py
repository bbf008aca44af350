"""One update of one tensor of scores: Adam on ``|S|``, with a pull toward the threshold."""

import functools
import math
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from .. import kernels
from ..kernels.contract import ScoreStep
from ..masking.learned import LearnedMask
from ..model.axes import Axes, axes_of
from ..model.targets import Site
from ..patterns.budget import Budget
from ..sharding import gathered, is_sharded, local, part_of, sum_over_shards, zeros_by_row
from . import damping

# Under a global amount, a tensor's rate grows as this power of how much smaller it is.
SMALL_TENSOR_BOOST = 0.4


class ScoreUpdate:
    """What the update needs to know about a mask's layer. All that changes is in `state`.

    It holds no tensor, since Accelerate replaces them when it shards a model.
    """

    def __init__(self, mask: LearnedMask, site: Site | None, centre: float, boost: float) -> None:
        self.mask, self.centre, self.boost = mask, centre, boost
        self.axes = (
            Axes() if site is None or mask.scores.dim() != len(mask.shape) else axes_of(site)
        )
        # The parametrizations whose original is W, if the gradient is to be damped.
        self.damped: Any = None
        is_matrix = mask.scores.shape == mask.shape and mask.scores.dim() > self.axes.depth
        if site and is_matrix and not (mask.warm_start or site.beneath) and mask.scores.numel():
            self.damped = site.parametrizations

    def __call__(
        self, parameter: nn.Parameter, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        assert parameter.grad is not None
        momentum, decay = group["betas"]
        axes = self.axes if momentum else Axes()
        # Where ranks hold different inputs of one output, each updates the whole tensor.
        whole = axes.input == 0 and is_sharded(parameter)
        fetch, by_output = gathered if whole else local, axes.by_output
        stored = fetch(parameter)
        scores = by_output(stored)
        if "step" not in state:
            self._begin(state, stored if whole else parameter, scores, momentum)
        count = state["step"] = state["step"] + 1
        rate = group["lr"] * self.boost * (group["gain"] if state.get("steered") else 1)
        rate *= math.sqrt(1 - decay**count) / (1 - momentum**count)
        step = ScoreStep(rate, momentum, decay, group["pull_per_lr"] * group["lr"], state["centre"])
        damp = None
        if self.damped is not None:
            damp = damping.prepare(state, by_output(fetch(self.damped.original)))
        if scores.numel():
            average = by_output(local(state["average"])) if momentum else None
            grad, variance = by_output(fetch(parameter.grad)), local(state["variance"])
            kernels.implementation(scores).update_scores(
                scores, grad, average, variance, step, damp
            )
        if damp is not None:
            damping.finish(
                state, damp, functools.partial(sum_over_shards, stored if whole else parameter)
            )
        if whole and is_sharded(parameter):
            local(parameter).copy_(part_of(stored, parameter))

    def _begin(self, state: dict[str, Any], like: Tensor, scores: Tensor, momentum: float) -> None:
        """Either a mean for each entry and a variance for each output, or the variance of each."""
        state.update(step=0, centre=self.centre)
        if not momentum:
            state["variance"] = torch.zeros_like(like)
            return
        shape = self.axes.by_output(torch.empty(like.shape, device="meta")).shape
        state["average"] = torch.zeros_like(like)
        state["variance"] = zeros_by_row(like, shape[: self.axes.depth])
        if self.damped is not None:
            width = shape[self.axes.depth :].numel()
            damping.begin(state, width, _mean_size(self.damped.original), scores.device)


def score_updates(
    masks: list[LearnedMask], sites: dict[Any, Site]
) -> dict[LearnedMask, ScoreUpdate]:
    families: dict[Budget | LearnedMask, list[LearnedMask]] = {}
    for mask in masks:
        families.setdefault(mask.budget or mask, []).append(mask)
    updates = {}
    for family in families.values():
        rivals = family[0].competitors
        # Where the competitors lie. Under an amount any centre will do, if all share it.
        centre = _mean_size(family[0].scores if rivals is None else rivals)
        for mask, boost in zip(family, _boosts(family), strict=True):
            updates[mask] = ScoreUpdate(mask, sites.get(mask), centre, boost)
    return updates


def _boosts(family: list[LearnedMask]) -> list[float]:
    """At one rate, large tensors would starve small ones, the last layer above all."""
    sizes = [max(mask.scores.numel(), 1) for mask in family]
    if not family[0].warm_start:
        return [(max(sizes) / size) ** SMALL_TENSOR_BOOST for size in sizes]
    # A trained model's typical layer, and its biases, must stay at the safe rate.
    matrices = {i: size for i, size in enumerate(sizes) if family[i].scores.dim() > 1}
    usual = statistics.median(matrices.values() or [1])
    return [max(usual / matrices.get(i, usual), 1) ** SMALL_TENSOR_BOOST for i in range(len(sizes))]


def _mean_size(tensor: Tensor) -> float:
    total = local(tensor.detach()).abs().sum(dtype=torch.float32)
    return float(sum_over_shards(tensor, total)) / max(tensor.numel(), 1)
