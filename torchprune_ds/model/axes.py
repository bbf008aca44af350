"""Which axes of a weight count its outputs, and which its inputs. Only this file knows."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from .targets import Site, derives_from, sites_of

ConvTranspose = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
Embedding = nn.Embedding | nn.EmbeddingBag


class Axes(NamedTuple):
    """Axes before these two count separate matrices, and any after them a kernel's taps."""

    output: int = 0
    input: int = 1
    # A transposed convolution stores its groups end to end along the input axis.
    groups: int = 1

    @property
    def depth(self) -> int:
        """How many leading axes of `by_output` it takes to name one output."""
        return min(self.output, self.input) + 1 + (self.groups > 1)

    def by_output(self, tensor: Tensor) -> Tensor:
        """A view with the axes of the outputs first."""
        if self.output < self.input:
            return tensor
        if self.groups > 1:
            tensor = tensor.unflatten(self.input, (self.groups, -1))
        return tensor.transpose(self.depth - 1, self.depth)


def holds_experts(module: nn.Module) -> bool:
    """Whether the module's own parameters stack the layers of a mixture of experts."""
    return any("Expert" in cls.__name__ for cls in type(module).__mro__)


def axes_of(site: Site) -> Axes:
    module, dims = site.module, site.weight.dim()
    if holds_experts(module) and dims == 3 - ("bias" in site.attribute):
        # Transformers flags the usual case. Llama 4 has no flag.
        transposed = getattr(module, "is_transposed", derives_from(module, "Llama4TextExperts"))
        return Axes(2, 1) if transposed and dims == 3 else Axes(1, 2)
    if isinstance(module, ConvTranspose) and dims > 1:
        return Axes(1, 0, module.groups)
    # GPT-2's Conv1D is a linear layer that stores its matrix transposed.
    return Axes(1, 0) if derives_from(module, "Conv1D") and dims > 1 else Axes()


def is_bias(site: Site) -> bool:
    """Whether the tensor has outputs but no inputs."""
    return site.weight.dim() <= axes_of(site).depth


def fan_in(site: Site) -> int:
    """The number of inputs to one output. A bias takes its layer's."""
    module, axes = site.module, axes_of(site)
    if isinstance(module, Embedding):
        return 1
    if is_bias(site):
        twins = site.attribute.replace("bias", "weight"), site.attribute.removesuffix("_bias")
        matrices = [other for other in sites_of(module) if not is_bias(other)]
        matrices.sort(key=lambda other: other.attribute not in twins)
        return fan_in(matrices[0]) if matrices else max(site.weight.numel(), 1)
    inputs, *taps = axes.by_output(site.weight).shape[axes.depth :]
    if isinstance(module, ConvTranspose):
        taps = [math.ceil(size / step) for size, step in zip(taps, module.stride, strict=True)]
    return max(inputs * math.prod(taps), 1)
