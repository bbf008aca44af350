"""Stopping a step that went wrong before it changes the model."""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..masking.base import Masking
from ..sharding import Ranks, local

# Optimizers square a gradient in float32.
MAX_GRADIENT = 1e18


class StepGuard:
    """Every rank reaches the same verdict. It is read on the host, so a device survives it."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, ranks: Ranks) -> None:
        self.ranks, self.optimizer = ranks, optimizer
        stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
        self.buffers = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in stored and not isinstance(module, Masking)
        ]
        self.variances = [place for place in self.buffers if place[1] == "running_var"]

    @contextlib.contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        """If the block raises, undo what the forward pass did to running statistics."""
        buffers = [getattr(module, name) for module, name in self.buffers]
        values = [None if b is None or is_lazy(b) else b.detach().clone() for b in buffers]
        try:
            yield
        except BaseException:
            for (module, name), buffer, value in zip(self.buffers, buffers, values, strict=True):
                if value is not None:
                    setattr(module, name, buffer)
                    buffer.data.resize_as_(value).copy_(value)
            raise

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def checked_loss(self, loss: Tensor) -> float:
        value = loss.item()
        self._require(
            math.isfinite(value), "the loss is NaN or infinite; check the data and the rate"
        )
        if self.variances:
            self._require(
                self._sum_below(math.inf, [getattr(*place) for place in self.variances]),
                "a running variance is NaN or infinite; check the data",
            )
        return value

    def check_gradients(self) -> None:
        grads = [parameter.grad for parameter in self.parameters()]
        self._require(
            self._sum_below(MAX_GRADIENT, [local(grad) for grad in grads if grad is not None]),
            "a gradient is NaN, infinite or too large to square; check the data, and the loss for "
            "roots or logarithms of zero",
        )

    def _sum_below(self, limit: float, tensors: list[Tensor]) -> bool:
        """A sum is the quickest way through a tensor, and keeps any NaN or infinity."""
        sums = [tensor.sum(dtype=torch.float32).to(self.ranks.device) for tensor in tensors]
        return not sums or all(abs(value) < limit for value in torch.stack(sums).tolist())

    def _require(self, holds: bool, problem: str) -> None:
        if self.ranks.sum([not holds])[0]:
            raise RuntimeError(problem)
