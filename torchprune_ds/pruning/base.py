"""What every mask parametrization shares, and the simplest one: a mask that does not learn."""

from typing import Any

import torch
from torch import Tensor, nn

from ..gradients import keep_bits
from ..kernels.memory import Workspace
from ..kernels.portable import pack_bits, unpack_bits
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
        self.workspace = Workspace()
        # One for each module that this was attached to: several, if the tensor is tied.
        self.markers: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "workspace"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"workspace": Workspace()})

    @property
    def mask(self) -> Tensor:
        """H as booleans, computed now."""
        raise NotImplementedError

    def masked(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, weight: Tensor) -> Tensor:
        # A frozen Parameter is passed as it is, since the kernels cannot watch an alias for writes.
        # Anything else may carry a tangent, or a gradient for an outer transform.
        if not self.train_weights and (weight.requires_grad or type(weight) is not nn.Parameter):
            weight = weight.detach()
        try:
            return self.masked(weight)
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

    def was_stripped(self) -> bool:
        """Whether torch's ``remove_parametrizations`` has taken this off, which tells nobody."""
        for marker in self.markers:
            if marker.name not in own_parameters(marker.module):
                return False
        return bool(self.markers)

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
        return keep_bits(weight, self.bits, self.workspace)
