"""What the comparison methods have in common: a copy to work on, ranking, and the result."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.bits import pack_bits
from ..masking.base import FixedMask, Masking
from ..model.attach import attach
from ..model.export import masks as masks_of
from ..model.selectors import Selector, choose
from ..model.targets import Target, targets_of
from ..patterns.selection import global_top_k_masks, top_k_mask
from ..scoring import apply_masks
from ..training.batches import Objective, batch_size
from ..training.state import Hook

Masks = dict[str, Tensor]
Batches = Iterable[Any]


class Found(dict[str, Tensor]):
    """Masks by name, from a method that trains.

    Attributes:
        trained: a copy of the model as training left it, under these masks.
        rewound: a copy with the weights that training started from, under these masks.
    """

    def __init__(self, trained: nn.Module, start: nn.Module) -> None:
        super().__init__(masks_of(trained))
        self.trained = apply_masks(trained, self)
        self.rewound = apply_masks(copy.deepcopy(start), self)


def working_copy(
    model: nn.Module, include: Selector, exclude: Selector
) -> tuple[nn.Module, list[Target]]:
    """A copy of `model`, and the tensors to prune in it."""
    for target in targets_of(model):
        if target.site.masking is not None or target.mask is not None:
            raise ValueError(f"{target.name} is already masked; start from the plain model")
    names = {target.name for target in choose(model, include, exclude)[0]}
    twin = copy.deepcopy(model)
    return twin, [target for target in targets_of(twin) if target.name in names]


def take_hooks(own: Hook, fit_options: dict[str, Any]) -> list[Hook]:
    """A method's hook, and then the user's, which leave `fit_options`."""
    for option in ("checkpoint", "keep_best", "patience"):
        if fit_options.get(option):
            raise ValueError(f"this method's schedule must run from start to end; drop {option}")
    return [own, *fit_options.pop("hooks", ())]


def noise_like(tensor: Tensor, generator: torch.Generator | None) -> Tensor:
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
    return noise.to(tensor.device)


def among(allowed: Tensor, scores: Tensor) -> Tensor:
    """Scores under which every allowed entry outranks every other."""
    return scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)


def top_survivors(scores: Mapping[str, Tensor], masks: Masks, keep: int) -> Masks:
    """A global ranking in which a pruned entry can never come back."""
    return global_top_k_masks({name: among(masks[name], s) for name, s in scores.items()}, keep)


class Probe(Masking):
    """Adds a zero to a tensor. Its gradient is the tensor's, under any tie or parametrization."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.shape, train_weights=False)
        self.weight = weight.detach()
        self.zero = nn.Parameter(torch.zeros_like(weight))

    def masked(self, weight: Tensor) -> Tensor:
        return self.weight + self.zero


def attach_probes(model: nn.Module, targets: list[Target]) -> dict[str, Probe]:
    model.requires_grad_(False)
    probes = {target.name: Probe(target.site.weight) for target in targets}
    for target in targets:
        attach(target.sites, probes[target.name])
    return probes


def gradients(
    value: Tensor, probes: Mapping[str, Probe], create_graph: bool = False
) -> dict[str, Tensor]:
    zeros = [probe.zero for probe in probes.values()]
    found = torch.autograd.grad(value, zeros, create_graph=create_graph, materialize_grads=True)
    return dict(zip(probes, found, strict=True))


def mean_gradients(
    function: Callable[[Any], Tensor], data: list[tuple[Any, float]], probes: Mapping[str, Probe]
) -> dict[str, Tensor]:
    total = {name: torch.zeros_like(probe.weight) for name, probe in probes.items()}
    for batch, share in data:
        for name, gradient in gradients(function(batch), probes).items():
            total[name].add_(gradient, alpha=share)
    return total


def sample(batches: Batches, objective: Objective, examples: int) -> list[tuple[Any, float]]:
    """The first batches that hold `examples` examples, each with its share of them."""
    taken, sizes = [], []
    for batch in batches:
        taken.append(batch)
        sizes.append(batch_size(*objective.split(batch)))
        if sum(sizes) >= examples:
            break
    if not taken:
        raise ValueError("batches is empty")
    return [(batch, size / sum(sizes)) for batch, size in zip(taken, sizes, strict=True)]


class Rewirable(FixedMask):
    """A mask that sparse training changes from time to time."""

    def __init__(self, target: Target, keep: int, generator: torch.Generator | None) -> None:
        if target.site.beneath:
            raise ValueError(
                f"{target.name} has a parametrization, so it cannot regrow; exclude it"
            )
        noise = noise_like(target.site.weight, generator)
        super().__init__(pack_bits(top_k_mask(noise, keep)), noise.shape, train_weights=True)
        self.site = target.site
        self.observing = False
        self.dense_gradient = torch.zeros_like(noise)
        attach(target.sites, self)

    def masked(self, weight: Tensor) -> Tensor:
        result = super().masked(weight)
        if self.observing and result.requires_grad:
            result.register_hook(self._observe)
        return result

    def _observe(self, gradient: Tensor) -> None:
        self.dense_gradient += gradient

    @torch.no_grad()
    def rewire(
        self, survivors: Tensor, growth: Tensor, optimizers: list[torch.optim.Optimizer]
    ) -> None:
        """Keep `survivors`, and refill the count by `growth`. New entries have no history."""
        before, weight = self.mask, self.site.weight
        grown = top_k_mask(among(~survivors, growth), int(before.sum() - survivors.sum()))
        self.bits = pack_bits(survivors | grown)
        states = [value for o in optimizers for value in o.state.get(weight, {}).values()]
        for tensor in (weight, *states):
            if isinstance(tensor, Tensor) and tensor.shape == weight.shape:
                # An entry that is dropped and grown at once has simply stayed.
                tensor.masked_fill_(grown & ~before, 0)
