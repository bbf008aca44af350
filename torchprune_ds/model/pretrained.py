"""Keeping Hugging Face's ``save_pretrained`` right on a masked model.

Left alone, it writes keys that ``from_pretrained`` does not know, which then draws random weights.
"""

from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import prune

from ..masking.base import FixedMask
from .export import baked_state_dict
from .holders import pretrained_models_around
from .targets import derives_from, join, plain_modules, targets_of


class SavePretrained:
    """Writes W ⊙ H under the plain keys. Live masks add their state, so that a Trainer resumes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.hook = model.register_load_state_dict_pre_hook(_load_under_fixed_masks)

    def __call__(
        self,
        folder: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model: Any = self.model
        if state_dict is None:
            state_dict = self._beside(baked_state_dict(model), model.state_dict())
        elif any(".parametrizations." in key or key.endswith("_orig") for key in state_dict):
            # From the given values: they may be an average, or be gathered on this rank alone.
            baker = nn.ModuleList([model])
            baker.forward = lambda: baked_state_dict(model)
            own, tied = model.state_dict(keep_vars=True), dict[int, Any]()
            given = {
                f"0.{key}": tied.setdefault(id(own.get(key, value)), value)
                for key, value in state_dict.items()
            }
            state_dict = self._beside(functional_call(baker, given, tie_weights=False), state_dict)
        save = type(model).save_pretrained
        return save(model, folder, is_main_process, state_dict, *args, **kwargs)

    def _beside(self, baked: dict[str, Any], masked: dict[str, Any]) -> dict[str, Any]:
        maskings = (target.site.masking for target in targets_of(self.model))
        are_fixed = all(masking is None or isinstance(masking, FixedMask) for masking in maskings)
        return baked if are_fixed else baked | masked


def _load_under_fixed_masks(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Load what :class:`SavePretrained` wrote. The masks stay, and so do the values under them."""
    own = model.state_dict()
    for target in targets_of(model):
        is_fixed = isinstance(target.site.masking, FixedMask) or target.site.torch_mask is not None
        keys = [prefix + name for name in target.names if prefix + name in state]
        if not is_fixed or not keys or state[keys[0]].shape != target.site.weight.shape:
            continue
        weight, mask = target.site.weight.detach(), target.mask
        assert mask is not None
        values = [state.pop(key) for key in keys][0].to(weight)
        values = torch.where(mask | (values != 0), values, weight)
        for name, site in target.named_sites.items():
            path = name.rpartition(".")[0]
            state.setdefault(prefix + join(path, next(iter(site.originals))), values)
            for key in (f"{name}_mask", join(path, f"parametrizations.{site.attribute}.0.bits")):
                if key in own:
                    state.setdefault(prefix + key, own[key])


def guard_save_pretrained(model: nn.Module) -> None:
    if not isinstance(vars(model).get("save_pretrained"), SavePretrained):
        vars(model)["save_pretrained"] = SavePretrained(model)


def keep_save_pretrained_right(model: nn.Module) -> None:
    """Guard the masked Hugging Face models in and around `model`, and no others."""
    modules = list(plain_modules(model).values())
    # Looking around is slow, and the library marks each module that it has built.
    if any(hasattr(module, "_is_hf_initialized") for module in modules):
        modules += pretrained_models_around(model)
    for module in (module for module in modules if derives_from(module, "PreTrainedModel")):
        if prune.is_pruned(module):
            guard_save_pretrained(module)
        elif isinstance(vars(module).get("save_pretrained"), SavePretrained):
            vars(module).pop("save_pretrained").hook.remove()
