"""One weight as a matrix of outputs by inputs, beside the Gram matrix of those inputs."""

import torch
from torch import Tensor

from ..devices import float64_device
from ..model.axes import Axes, axes_of, is_bias
from ..model.patterned import PatternName, fitted_pattern
from ..model.targets import Target
from ..patterns.groups import Groups

# An input that the data hardly excites counts as this fraction of a typical one's energy.
QUIET = 1e-3


class Layer:
    """Its tensors have the shape (outputs, inputs, *taps), however the weight is stored."""

    def __init__(self, target: Target, gram: Tensor | None, pattern: PatternName) -> None:
        self.stored, self.gram = target.site.weight.detach(), gram
        self.axes = None if is_bias(target.site) else axes_of(target.site)
        weight = self._by_output(self.stored.to(None if gram is None else gram.device))
        depth = 1 if self.axes is None else self.axes.depth
        self.weight = weight.flatten(0, depth - 1).float().contiguous()
        self.pattern = fitted_pattern(pattern, target.name, self.weight.shape, Axes())
        self.groups = 1 if gram is None else len(gram)
        # Whether more is known of the inputs than their sizes.
        self.is_correlated = gram is not None and gram.dim() == 3

    def _by_output(self, tensor: Tensor) -> Tensor:
        return tensor.view(1, -1) if self.axes is None else self.axes.by_output(tensor)

    def as_stored(self, values: Tensor) -> Tensor:
        stored = torch.empty_like(self.stored, dtype=values.dtype)
        view = self._by_output(stored)
        view.copy_(values.reshape(view.shape))
        return stored

    def matrices(self, values: Tensor) -> Tensor:
        """A view as (groups, outputs, inputs × taps), which the Gram matrices multiply."""
        return values.view(self.groups, len(values) // self.groups, -1)

    def input_norms(self) -> Tensor:
        """As (groups, 1, inputs × taps). Where nothing was measured, all inputs count alike."""
        if self.gram is None or not self.gram.any():
            return torch.ones_like(self.matrices(self.weight)[:, :1])
        energy = self.gram if self.gram.dim() == 2 else self.gram.diagonal(dim1=1, dim2=2)
        return energy.clamp(min=QUIET * energy[energy > 0].median()).sqrt().unsqueeze(1)

    def correlations(self, damping: float) -> Tensor:
        """Of the inputs, with `damping` added to the diagonal."""
        assert self.gram is not None
        norms = self.input_norms()
        correlations = (self.gram / norms).div_(norms.mT).to(float64_device(norms))
        correlations.diagonal(dim1=1, dim2=2).add_(damping)
        return correlations

    def inverse_correlations(self, damping: float) -> Tensor:
        factor = torch.linalg.cholesky(self.correlations(damping))
        return torch.cholesky_inverse(factor).to(self.weight.device)

    def importance(self) -> Tensor:
        """Each entry times the norm of its input."""
        return (self.matrices(self.weight) * self.input_norms()).view_as(self.weight)

    def contests(self, units: Tensor) -> Tensor:
        """A view of a value for each unit, in which those that compete lie along axis 2.

        Entries compete within an output, as a layer's loudest outputs matter no more than others.
        """
        if isinstance(self.pattern, Groups):
            return units.view(len(units), -1, self.pattern.size, units.shape[2:].numel())
        return units.view(len(units) if self.pattern.unit_size == 1 else 1, 1, -1, 1)
