"""Who else holds a masked weight: a tied module, a model around it, or an older optimizer.

A tensor does not know its holders, so each question takes one look through the live objects. It
is asked only where nothing cheaper can answer, and one look answers it for every mask.
"""

import gc
import sys
import warnings
import weakref
from collections import defaultdict
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..masking.base import Masking

Kind = TypeVar("Kind")
_models_around: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakSet[nn.Module]]"
_models_around = weakref.WeakKeyDictionary()


def _alive(kind: type[Kind]) -> list[Kind]:
    # Not isinstance, which would wake lazy proxies.
    return [thing for thing in gc.get_objects() if type.__subclasscheck__(kind, type(thing))]


def shares_weight(masking: Masking) -> bool:
    """Whether baking `masking` into W would change a module that it does not mask."""
    if masking.shares_weight is None:
        holders: dict[int, set[Masking | None]] = defaultdict(set)
        for module in filter(vars, _alive(nn.Module)):
            chain = module if isinstance(module, parametrize.ParametrizationList) else ()
            mask = next((entry for entry in chain if isinstance(entry, Masking)), None)
            for parameter in nn.Module.parameters(module, recurse=False):
                holders[id(parameter)].add(mask)
        for masks in holders.values():
            for mask in masks:
                if mask is not None:
                    mask.shares_weight = len(masks) > 1
    return bool(masking.shares_weight)


def pretrained_models_around(module: nn.Module) -> list[nn.Module]:
    """The Hugging Face models that contain `module`."""
    if (library := sys.modules.get("transformers.modeling_utils")) and module not in _models_around:
        modules = list(filter(vars, _alive(nn.Module)))
        _models_around.update({other: weakref.WeakSet() for other in modules})
        for model in (other for other in modules if isinstance(other, library.PreTrainedModel)):
            for inner in model.modules():
                _models_around[inner].add(model)
    return list(_models_around.get(module, ()))


class StaleOptimizerCheck:
    """Warns if scores never move, and an optimizer holds their weight but none holds them."""

    # Backward passes to wait. The check then removes itself.
    PATIENCE = 3
    waiting: "weakref.WeakSet[StaleOptimizerCheck]" = weakref.WeakSet()

    def __init__(self, scores: Tensor, weight: Tensor) -> None:
        # A weak reference to a tensor would stop torch from swapping it in a conversion.
        self.scores_id, self.weight_id = id(scores), id(weight)
        self.passes = 0
        self.hook = scores.register_post_accumulate_grad_hook(self._after_backward)

    def _after_backward(self, scores: Tensor) -> None:
        self.passes += 1
        if self.passes == 1:
            self.first_sum = scores.detach().sum()
            self.waiting.add(self)
        elif self.passes == self.PATIENCE:
            self.hook.remove()
            capturing = scores.is_cuda and torch.cuda.is_current_stream_capturing()
            if self in self.waiting and not capturing and self.first_sum == scores.detach().sum():
                self._look_at_optimizers()

    def _look_at_optimizers(self) -> None:
        optimizers = _alive(torch.optim.Optimizer)
        groups = (group for o in optimizers for group in vars(o).get("param_groups", ()))
        held = {id(parameter) for group in groups for parameter in group["params"]}
        checks = list(self.waiting)
        self.waiting.clear()
        if any(check.weight_id in held and check.scores_id not in held for check in checks):
            warnings.warn(
                "scores keep getting gradients but are in no optimizer, so the mask cannot "
                "learn; build the optimizer after masking the model, over "
                "torchprune_ds.score_parameters(model) or model.parameters()",
                stacklevel=1,
            )
