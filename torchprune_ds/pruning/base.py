"""What every mask parametrization shares, and the simplest one: a mask that does not learn."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.memory import Recycler
from ..kernels.portable import Allocate, pack_bits, unpack_bits
from ..selection import keep_bits
from ..torch_internals import KeepsDtypes, own_parameters

ALREADY_MASKED = (
    "already has a live mask; call torchprune_ds.to_prune or torchprune_ds.remove first"
)


class Masking(KeepsDtypes):
    """A parametrization that computes W ⊙ H. Subclasses say where H comes from."""

    def __init__(self, shape: torch.Size, train_weights: bool) -> None:
        super().__init__()
        self.shape = shape
        self.train_weights = train_weights
        self.recycler = Recycler()
        # One for each module that this was attached to: several, if the tensor is tied.
        self.markers: list[Any] = []

    @property
    def mask(self) -> Tensor:
        """H as booleans, computed now."""
        raise NotImplementedError

    def masked(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, weight: Tensor) -> Tensor:
        try:
            return self.masked(weight if self.train_weights else weight.detach())
        except AttributeError as error:
            # Module.__getattr__ would swallow it and report that the layer has no weight.
            raise RuntimeError(f"{type(self).__name__} failed: {error}") from error

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Assigning to a masked tensor replaces W and keeps H."""
        if weight.shape != self.shape:
            raise ValueError(
                f"the mask has shape {tuple(self.shape)}, but the tensor has {tuple(weight.shape)}"
            )
        return weight

    def allocator(self, trained: Tensor) -> Allocate:
        """Memory is held from step to step only while `trained` is being trained."""
        if trained.requires_grad and torch.is_grad_enabled():
            return self.recycler
        if not torch.compiler.is_compiling():
            self.recycler.spare = None
        return torch.empty_like

    def was_stripped(self) -> bool:
        """Whether torch's ``remove_parametrizations`` has taken this off, which tells nobody."""
        return bool(self.markers) and all(m.name in own_parameters(m.module) for m in self.markers)

    def release(self) -> None:
        """Called once this is off its model."""


class FixedMask(Masking):
    """A constant mask, held at one bit an entry."""

    bits: Tensor

    def __init__(self, bits: Tensor, shape: torch.Size, train_weights: bool = False) -> None:
        super().__init__(shape, train_weights)
        self.register_buffer("bits", bits)

    @staticmethod
    def of(mask: Tensor, train_weights: bool) -> "FixedMask":
        return FixedMask(pack_bits(mask), mask.shape, train_weights)

    @property
    def mask(self) -> Tensor:
        return unpack_bits(self.bits, self.shape)

    def masked(self, weight: Tensor) -> Tensor:
        return keep_bits(weight, self.bits, self.allocator(weight))
