"""Which part of double scoring does the work: the competition, or the extra parameters?"""

import hashlib
import statistics
from typing import Any

import torch
from torch import Tensor, nn

from ...masking.base import Masking
from ...masking.starts import THRESHOLD
from ...masking.straight_through import straight_through
from ...model.attach import attach
from ...model.export import masks
from ...model.targets import targets_of
from ...patterns.selection import selected
from ...scoring import double_score, edge_popup
from ...training.state import Hook, State
from ..runs import Report, mean_and_spread, new_figure, spread
from .setup import Setup

ADAM_LR = 1e-3
VARIANTS = (
    "double scoring",
    "T constant",
    "edge-popup at 0.5",
    "edge-popup at the learned densities",
    "Adam: double scoring",
    "Adam: two scores, no competition",
    "Adam: edge-popup on (W, 0)",
    "Adam: T trainable",
    "Adam with decay: T frozen",
    "Adam with decay: T trainable",
)


class _Augmented(Masking):
    """Edge-popup at density ½ on the weights (W, 0), with the scores (S, T) as one parameter."""

    def __init__(self, scores: Tensor, competitors: Tensor) -> None:
        super().__init__(scores.shape, train_weights=False)
        self.scores = nn.Parameter(torch.stack([scores, competitors]).detach())

    @property
    def mask(self) -> Tensor:
        return selected(self.scores, None, self.shape.numel())[0]

    def masked(self, weight: Tensor) -> Tensor:
        augmented = torch.stack([weight, torch.zeros_like(weight)])
        return straight_through(augmented, self.scores, None, weight.numel()).sum(0)


class _TwoScores(Masking):
    """Edge-popup on the sum of two trainable scores: as many parameters, but no competition."""

    def __init__(self, scores: Tensor, keep: int) -> None:
        super().__init__(scores.shape, train_weights=False)
        self.scores = nn.Parameter(torch.stack([scores, torch.zeros_like(scores)]).detach())
        self.keep = keep

    @property
    def mask(self) -> Tensor:
        return selected(self.scores.sum(0), None, self.keep)

    def masked(self, weight: Tensor) -> Tensor:
        return straight_through(weight, self.scores.sum(0), None, self.keep)


class _ZeroGradients(Hook):
    """The paper's T is in the optimizer, with a gradient of zero."""

    def __init__(self, competitors: list[Tensor]) -> None:
        self.competitors = competitors

    def after_backward(self, state: State) -> None:
        for tensor in self.competitors:
            tensor.grad = torch.zeros_like(tensor)


def ablation(setup: Setup) -> Report:
    def ablation_run(variant: str, seed: int) -> Any:
        model = setup.random_mlp(seed)
        if "learned" in variant:
            learned = setup.runs.get(ablation_run, variant=VARIANTS[0], seed=seed)["densities"]
            edge_popup(model, {name: 1.0 - density for name, density in learned.items()}, seed=seed)
        elif "at 0.5" in variant or "no competition" in variant:
            edge_popup(model, 0.5, seed=seed)
        else:
            double_score(model, seed=seed)
        result = setup.train(model, seed, **_prepare(model, variant))
        bits = b"".join(mask.cpu().numpy().tobytes() for mask in masks(model).values())
        return result | {"masks_sha256": hashlib.sha256(bits).hexdigest()}

    data = {variant: setup.over_seeds(ablation_run, variant=variant) for variant in VARIANTS}
    rows = []
    for variant, result in data.items():
        twin = next(
            v for v, other in data.items() if other["masks_sha256"] == result["masks_sha256"]
        )
        cells = map(mean_and_spread, (result["accuracy"], result["density"]))
        rows.append([variant, *cells, "" if twin == variant else twin])
    figure = new_figure(7, 3.6)
    axes = figure.subplots()
    accuracies = [result["accuracy"] for result in data.values()]
    means, errors = list(map(statistics.fmean, accuracies)), list(map(spread, accuracies))
    axes.errorbar(means, VARIANTS, xerr=errors, fmt="o")
    axes.set_xlabel("test accuracy (%)")
    axes.invert_yaxis()
    return Report(data, ["variant", "accuracy (%)", "density", "same masks as"], rows, figure)


def _prepare(model: nn.Module, variant: str) -> dict[str, Any]:
    """Turn the masked model into `variant`, and return its options for ``fit``."""
    options: dict[str, Any] = {}
    layers: list[Any] = [target.site.masking for target in targets_of(model)]
    for target, layer in zip(targets_of(model), layers, strict=True):
        if variant == "T constant":
            layer.competitors.fill_(THRESHOLD)
        elif "(W, 0)" in variant:
            attach(target.sites, _Augmented(layer.scores, layer.competitors))
        elif "no competition" in variant:
            attach(target.sites, _TwoScores(layer.scores, layer.keep))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if "T trainable" in variant:
        competitors = [layer.competitors for layer in layers]
        trained += competitors
        options["hooks"] = [_ZeroGradients(competitors)]
    if variant.startswith("Adam"):
        decay = 1e-4 if "decay" in variant else 0.0
        options["optimizer"] = torch.optim.Adam(trained, ADAM_LR, weight_decay=decay)
    return options
