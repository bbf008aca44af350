"""The ten methods by name, and the two ways in which their masks are judged."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .. import methods
from ..scoring import apply_masks
from ..training.batches import LossFn
from ..training.loop import fit
from .batch_norm import recompute_batch_norm

METHODS: dict[str, Callable[..., Mapping[str, Tensor]]] = {
    "double_score": methods.double_score,
    "edge_popup": methods.edge_popup,
    "random": methods.random,
    "snip": methods.snip,
    "grasp": methods.grasp,
    "synflow": methods.synflow,
    "imp": methods.imp,
    "set": methods.set_,
    "rigl": methods.rigl,
    "movement": methods.movement,
}


def trains(name: str) -> bool:
    return "epochs" in inspect.signature(METHODS[name]).parameters


def find_masks(
    name: str,
    model: nn.Module,
    batches: Iterable[Any],
    loss_fn: LossFn | None,
    amount: float | None,
    seed: int,
    **fit_options: Any,
) -> Mapping[str, Tensor]:
    """Call a method with those options that it takes. None stands for its own default."""
    options = (fit_options if trains(name) else {}) | {"amount": amount}
    if "seed" in inspect.signature(METHODS[name]).parameters:
        options["seed"] = seed
    return METHODS[name](
        model, batches, loss_fn, **{k: v for k, v in options.items() if v is not None}
    )


def strong_ticket(
    model: nn.Module, masks: Mapping[str, Tensor], batches: Iterable[Any]
) -> nn.Module:
    """The masks on a copy of the untrained weights, with BatchNorm statistics that suit them."""
    ticket = apply_masks(copy.deepcopy(model), masks)
    recompute_batch_norm(ticket, batches)
    return ticket


def weak_ticket(
    model: nn.Module, masks: Mapping[str, Tensor], batches: Iterable[Any], **fit_options: Any
) -> nn.Module:
    """A copy whose surviving weights have been trained."""
    ticket = apply_masks(copy.deepcopy(model), masks, train_weights=True)
    fit(ticket, batches, **fit_options)
    return ticket
