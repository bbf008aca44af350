"""Copies of a model that share its weights. All work is done on these, and never on the model."""

import copy
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..masking.base import FixedMask
from .attach import attach
from .targets import Site, Target


@dataclass
class Changes:
    """What pruning would do to a model."""

    # Each target of the model, with its packed mask.
    masks: list[tuple[Target, Tensor]] = field(default_factory=list)
    # New values for the model's parameters and buffers.
    values: dict[Tensor, Tensor] = field(default_factory=dict)
    # For the model as a whole.
    notes: dict[str, Any] = field(default_factory=dict)

    def update(self, other: "Changes") -> None:
        self.masks += other.masks
        self.values |= other.values


class Replica:
    """`original` as `changes` would leave it, frozen and in eval mode.

    Its weights are copied only if they have to move to `device`.
    """

    def __init__(
        self,
        original: nn.Module,
        device: torch.device | None = None,
        changes: Changes | None = None,
    ) -> None:
        changes, memo = changes or Changes(), dict[int, Any]()
        modules = list(original.modules())
        # Such as the weight that the hook-based weight_norm derives, which deepcopy refuses.
        loose = (v for module in modules for v in vars(module).values() if isinstance(v, Tensor))
        for tensor in itertools.chain(original.parameters(), original.buffers(), loose):
            is_weight = isinstance(tensor, nn.Parameter)
            value = changes.values.get(tensor, tensor).detach().to(device, copy=not is_weight)
            memo[id(tensor)] = nn.Parameter(value, requires_grad=False) if is_weight else value
        self.module = copy.deepcopy(original, memo).eval()
        self.twins: dict[nn.Module, nn.Module] = {module: memo[id(module)] for module in modules}
        for module in self.twins.values():
            # A block that is run twice would attend to its first run.
            if getattr(config := getattr(module, "config", None), "use_cache", False):
                config.use_cache = False  # type: ignore[union-attr]
            # It computes the same, and cuDNN has a backward pass only in training mode.
            if isinstance(module, nn.RNNBase):
                module.train().dropout = 0.0
        for target, bits in changes.masks:
            if target.site.module in self.twins:
                weight = (twin := self.target(target)).site.weight
                attach(twin.sites, FixedMask(bits.to(weight.device), weight.shape))

    def target(self, target: Target) -> Target:
        """The twin of one of the original's targets."""
        sites = target.named_sites.items()
        return Target(
            {n: Site(self.twins[s.module], s.attribute) for n, s in sites if s.module in self.twins}
        )


def stored_in(targets: Iterable[Target]) -> list[Tensor]:
    return [tensor for target in targets for tensor in target.site.originals.values()]
