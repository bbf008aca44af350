"""Remembering the epoch with the best validation result, and stopping when it is long past."""

import copy
from typing import Any, Literal

from torch import Tensor, nn

from .._compat import unwrap
from .state import State

Monitor = Literal["loss", "accuracy"]


class Best:
    def __init__(self, monitor: Monitor, patience: int | None) -> None:
        self.monitor, self.patience = monitor, patience
        self.values: dict[str, Any] = {}

    def judge(self, state: State) -> None:
        history = state.history
        if self.monitor == "accuracy" and not history.validation_accuracy:
            raise ValueError('monitor="accuracy" needs a classification task; monitor the loss')
        errors = history.validation_loss
        if self.monitor == "accuracy":
            errors = [1 - accuracy for accuracy in history.validation_accuracy]
        best = history.best_epoch
        # A NaN is never the best, unless there is nothing else.
        if best is None or errors[-1] < errors[best] or errors[best] != errors[best]:
            history.best_epoch, self.values = len(errors) - 1, _changing_state(state.model)
        elif self.patience is not None and len(errors) - 1 - best >= self.patience:
            state.stop = True

    def restore(self, model: nn.Module) -> None:
        unwrap(model).load_state_dict(self.values, strict=False)


def _changing_state(model: nn.Module) -> dict[str, Any]:
    """A copy, on the CPU, of all but the frozen parameters."""
    state = unwrap(model).state_dict(keep_vars=True)
    return {
        key: value.detach().to("cpu", copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for key, value in state.items()
        if not isinstance(value, nn.Parameter) or value.requires_grad
    }
