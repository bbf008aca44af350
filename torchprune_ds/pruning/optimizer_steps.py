"""Tells masks about optimizer steps, in loops that never call this library."""

import functools
import itertools
import warnings
import weakref
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..torch_internals import never_compiled


class Listener(Protocol):
    def after_step(self, stepped: set[int]) -> None:
        """`stepped` holds the ids of the optimizer's parameters."""


# In order of creation, because a listener may communicate and every rank must do so in step.
_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()
_keys = itertools.count()


@functools.cache
def _install_hook() -> None:
    @never_compiled
    def notify(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if _listeners:
            stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for listener in list(_listeners.values()):
                listener.after_step(stepped)

    register_optimizer_step_post_hook(notify)


def subscribe(listener: Listener) -> int:
    """Call `listener` after every optimizer step for as long as it lives."""
    _install_hook()
    key = next(_keys)
    _listeners[key] = listener
    return key


class ForgottenScores:
    """Warns when an optimizer holds a masked weight but nothing ever steps its scores."""

    # A second optimizer may hold the scores, so give it time to show up.
    PATIENCE = 3

    def __init__(self, method: Any, weight: torch.Tensor) -> None:
        # A weak reference to a tensor would stop torch from swapping it in a conversion.
        self.method, self.weight_id = weakref.ref(method), id(weight)
        self.misses = 0
        self.key = subscribe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # No optimizer can be older than a copy.
        return type(None), ()

    def after_step(self, stepped: set[int]) -> None:
        scores = getattr(self.method(), "scores", None)
        if scores is None or id(scores) in stepped:
            del _listeners[self.key]
        elif self.weight_id in stepped and scores.grad is not None:
            self.misses += 1
            if self.misses == self.PATIENCE:
                del _listeners[self.key]
                warnings.warn(
                    "scores keep getting gradients but are in no optimizer, so the mask cannot "
                    "learn; build the optimizer after masking the model, over "
                    "torchprune_ds.score_parameters(model) or model.parameters()",
                    stacklevel=4,
                )
