"""From a batch, in any of the usual shapes, to a loss."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import unwrap
from ..devices import moved
from ..sharding import compute_device

LossFn = Callable[[Any, Any], Tensor]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Outcome(NamedTuple):
    loss: Tensor
    size: int
    # For classification, how many examples are right and how many have a label.
    grades: tuple[Tensor, Tensor] | None


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: map_tensors(function, value) for key, value in batch.items()}
    if type(batch) in (tuple, list):
        return type(batch)(map_tensors(function, value) for value in batch)
    if isinstance(batch, tuple) and not hasattr(batch, "to"):
        return type(batch)(*(map_tensors(function, value) for value in batch))
    return batch


def prediction_of(output: Any) -> Any:
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else output


def batch_size(args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> int:
    values = target, *args, *kwargs.values()
    return next((len(value) for value in values if isinstance(value, Tensor) and value.dim()), 1)


class Objective:
    """Runs `model` on a batch and scores the result.

    A batch is ``(*inputs, target)``, or a dict of inputs with the target under one of
    ``TARGET_KEYS``. Without a `loss_fn`, a model that takes the target computes its own loss, as
    Hugging Face's do, and any other is scored by cross-entropy.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFn | None, smoothing: float = 0.0) -> None:
        self.model, self.loss_fn, self.smoothing = model, loss_fn, smoothing
        self.arguments = inspect.signature(unwrap(model).forward).parameters
        self.device = compute_device(next(model.parameters(), torch.empty(0)))

    def on_device(self, batch: Any) -> Any:
        return map_tensors(lambda tensor: moved(tensor, self.device), batch)

    def split(self, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The model's positional and keyword arguments and the target, on the model's device."""
        batch = self.on_device(batch)
        if isinstance(batch, tuple | list) and len(batch) > 1:
            *inputs, target = batch
            if len(inputs) == 1 and isinstance(inputs[0], dict):
                return *self._by_name(inputs[0]), target
            return tuple(inputs), {}, target
        if not isinstance(batch, dict):
            raise TypeError(
                f"a batch must be (inputs, target) or a dict, got {type(batch).__name__}; "
                "pass an iterable of batches, such as a DataLoader"
            )
        key = next((key for key in TARGET_KEYS if key in batch), None)
        if key is None:
            return *self._by_name(batch), None
        own_loss = self.loss_fn is None and key in self.arguments
        return *self._by_name({k: v for k, v in batch.items() if own_loss or k != key}), batch[key]

    def _by_name(self, inputs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if len(inputs) == 1 and not inputs.keys() <= self.arguments.keys():
            return tuple(inputs.values()), {}
        return (), inputs

    def __call__(self, batch: Any) -> Outcome:
        args, kwargs, target = self.split(batch)
        output = self.model(*args, **kwargs)
        prediction = prediction_of(output)
        if self.loss_fn is not None:
            loss = self.loss_fn(prediction, target)
        elif isinstance(output, Mapping) and output.get("loss") is not None:
            loss = output["loss"]
        elif isinstance(output, Tensor) and output.dim() == 0:
            loss = output
        else:
            loss = self._cross_entropy(prediction, target)
        if not isinstance(loss, Tensor) or loss.dim():
            raise TypeError("the loss must be a scalar tensor; reduce it with .mean()")
        size = batch_size(args, kwargs, target)
        if not _is_classification(prediction, target):
            return Outcome(loss, size, None)
        correct = (prediction.detach().max(1).indices == target).sum()
        return Outcome(loss, size, (correct, (target >= 0).sum()))

    def _cross_entropy(self, prediction: Any, target: Any) -> Tensor:
        if target is None:
            raise ValueError(f"the batch has no target; put it under one of {TARGET_KEYS}")
        if not isinstance(prediction, Tensor) or prediction.dim() < 2 or prediction.shape[1] < 2:
            raise ValueError("the model does not return class logits; pass a loss_fn")
        if target.is_floating_point() and not _are_probabilities(target):
            raise ValueError("the targets are neither classes nor probabilities; pass a loss_fn")
        return nn.functional.cross_entropy(prediction, target, label_smoothing=self.smoothing)


def _are_probabilities(target: Tensor) -> bool:
    return target.dim() > 1 and bool(((target.sum(1) - 1).abs() < 0.02).all() & (target >= 0).all())


def _is_classification(prediction: Any, target: Any) -> bool:
    return (
        isinstance(prediction, Tensor)
        and isinstance(target, Tensor)
        and not target.is_floating_point()
        and prediction.dim() == 2
        and prediction.shape[1] > 1
        and target.shape == prediction.shape[:1]
    )
