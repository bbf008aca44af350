"""Reading masks off a model, and leaving: baked weights, plain modules, torch's own format."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils import prune

from .._compat import plain_name, pruning_hooks, unwrap
from ..masking.base import Masking
from ..masking.learned import LearnedMask
from ..sharding import gathered, reshard
from .attach import (
    bake,
    baked_originals,
    check_changeable,
    detach,
    drop_marker,
    sites_sharing,
    thaw,
)
from .holders import shares_weight
from .selectors import stored_targets
from .targets import NOTES, Model, Site, Target, derives_from, join, plain_modules, targets_of


def score_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The trainable scores of every live mask, for an optimizer.

    Parameters in ``keep_trainable`` are not among them. ``model.parameters()`` has both.
    """
    reshard(model)
    methods = [module for module in model.modules() if isinstance(module, LearnedMask)]
    if not methods:
        raise ValueError("the model has no scores; call torchprune_ds.double_score(model) first")
    return [method.scores for method in methods]


def masks(model: nn.Module) -> dict[str, Tensor]:
    """The current masks as booleans, by the plain model's parameter names.

    Fixed masks and torch's own are included. For a sharded model, call this on every rank.
    """
    return {target.name: mask for target, mask in current_masks(targets_of(model))}


def current_masks(targets: Iterable[Target]) -> Iterator[tuple[Target, Tensor]]:
    """The masked targets with their masks, one at a time. A budget is renewed only once."""
    renewed = set()
    for target in targets:
        masking = target.site.masking
        if isinstance(masking, LearnedMask) and masking.budget is not None:
            if masking.budget not in renewed:
                renewed.add(masking.budget)
                masking.budget.renew()
            yield target, masking.mask_for_share()
        elif (mask := target.mask) is not None:
            yield target, mask


def plain_keys(site: Site) -> list[str]:
    """The keys that the site's originals have once its mask is gone."""
    others = [entry for entry in site.chain if entry is not site.masking]
    return list(site.originals) if others else [site.attribute]


def plain_state(model: nn.Module) -> dict[str, Any]:
    """The state dict that the model would have without its masks. Nothing is copied."""
    renamed: dict[str, str | None] = {}
    for target in targets_of(model):
        for name, site in target.named_sites.items():
            path = name.rpartition(".")[0]
            for key, plain in zip(site.originals, plain_keys(site), strict=True):
                renamed[join(path, key)] = join(path, plain)
            if site.torch_mask is not None:
                renamed[name + "_mask"] = None
            if site.masking is not None:
                prefix, kept = join(path, f"parametrizations.{site.attribute}"), 0
                for index, entry in enumerate(site.chain):
                    for key in entry.state_dict():
                        moved = None if entry is site.masking else f"{prefix}.{kept}.{key}"
                        renamed[f"{prefix}.{index}.{key}"] = moved
                    kept += entry is not site.masking
    state = {plain_name(k): v for k, v in unwrap(model).state_dict(keep_vars=True).items()}
    return {new: value for key, value in state.items() if (new := renamed.get(key, key))}


def baked_state_dict(model: nn.Module) -> dict[str, Any]:
    """A state dict with W ⊙ H in place of each masked weight, which the plain model loads strictly.

    `model` is unchanged. As in ``state_dict``, unmasked entries share its memory. For a sharded
    model, call this on every rank; each gets whole tensors.
    """
    baked = {}
    for target, mask in current_masks(targets_of(model)):
        if target.site.masking is not None and not target.is_masked_alike:
            raise ValueError(
                f"{target.name} is tied, but its owners' masks differ, so the plain model cannot "
                "hold them; mask all of them, or call torchprune_ds.remove, which unties them"
            )
        originals = baked_originals(target.site, mask)
        if originals is None:
            raise ValueError(
                f"the parametrization under the mask of {target.name} cannot hold W ⊙ H; use "
                "torchprune_ds.save_ticket, or take that parametrization off before masking"
            )
        for name, site in target.named_sites.items():
            for key, value in zip(plain_keys(site), originals, strict=True):
                baked[join(name.rpartition(".")[0], key)] = value
    state: Any = OrderedDict()
    for key, value in plain_state(model).items():
        is_unmasked_tensor = isinstance(value, Tensor) and key not in baked
        state[key] = gathered(value.detach()) if is_unmasked_tensor else baked.get(key, value)
    return state


def remove(model: Model) -> Model:
    """Make every mask permanent and leave plain modules that hold W ⊙ H, in place.

    Classes, parameter objects, ties and ``requires_grad`` are as they were before masking, except
    that a weight is untied from owners that did not have its mask. Above a parametrization that
    cannot hold W ⊙ H, such as ``spectral_norm``, a constant mask stays.
    """
    for target, masking, mask in _masks_to_take_off(model):
        site = next(site for site in target.sites if site.masking is masking)
        sites = [*sites_sharing(site), *(s for s in target.sites if s.masking is masking)]
        bake(list(dict.fromkeys(sites)), mask, not target.is_masked_alike or shares_weight(masking))
    _clean_up(model)
    return model


def to_prune(model: Model) -> Model:
    """Convert every mask to torch's own ``weight_orig`` and ``weight_mask`` form, in place."""
    masked = _masks_to_take_off(model)
    for target, _, _ in masked:
        if any(len(site.chain) > 1 for site in target.sites):
            raise ValueError(
                f"{target.name} has another parametrization, which torch's pruning does not "
                "support; use torchprune_ds.remove"
            )
    sites = [(s, mask) for t, masking, mask in masked for s in t.sites if s.masking is masking]
    for site, _ in sites:
        detach(site)
    _clean_up(model)
    for site, mask in sites:
        prune.custom_from_mask(site.module, site.attribute, mask)
    pruned = {site.module for site, _ in sites}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and module.out_proj in pruned:
            module.register_forward_pre_hook(_refresh_out_proj)
    keep_save_pretrained_right(model)
    return model


def _refresh_out_proj(attention: nn.MultiheadAttention, inputs: object) -> None:
    """Attention reads its output layer's weights without calling it, so torch's hook never runs."""
    for hook in pruning_hooks(attention.out_proj).values():
        hook(attention.out_proj, inputs)


def _masks_to_take_off(model: nn.Module) -> list[tuple[Target, Masking, Tensor]]:
    targets = [target for target in changeable_targets(model) if target.site.masking is not None]
    found = []
    for target, mask in current_masks(targets):
        # The owners of a tied tensor may have been masked one by one.
        for masking in dict.fromkeys(filter(None, (site.masking for site in target.sites))):
            found.append(
                (target, masking, mask if masking is target.site.masking else masking.mask)
            )
    return found


def changeable_targets(model: nn.Module) -> list[Target]:
    """The targets, if the masks among them can be changed in place."""
    targets = stored_targets(model)
    for target in targets:
        if target.site.masking is not None:
            check_changeable(target.site)
    return targets


def _clean_up(model: nn.Module) -> None:
    for target in targets_of(model):
        for site in target.sites:
            drop_marker(site)
            thaw(site)
    for module in plain_modules(model).values():
        vars(module).pop(NOTES, None)
        if getattr(vars(module).get("save_pretrained"), "func", None) is _save_pretrained:
            del module.save_pretrained


def keep_save_pretrained_right(model: nn.Module) -> None:
    """Hugging Face would reload a live state dict as a model with freshly random weights."""
    for module in plain_modules(model).values():
        if derives_from(module, "PreTrainedModel") and prune.is_pruned(module):
            guard_save_pretrained(module)


def guard_save_pretrained(model: nn.Module) -> None:
    vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)


def _save_pretrained(model: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    """Write the baked weights for ``from_pretrained``, and the live state for resuming."""
    if state_dict is None:
        state_dict = baked_state_dict(model) | model.state_dict()
    elif any(".parametrizations." in key or key.endswith("_orig") for key in state_dict):
        # From the given values: they may be an average, or have been gathered on this rank alone.
        baker = nn.ModuleList([model])
        baker.forward = lambda: baked_state_dict(model)
        given = {f"0.{key}": value for key, value in state_dict.items()}
        state_dict = functional_call(baker, given, tie_weights=False) | state_dict
    return type(model).save_pretrained(model, *args, state_dict=state_dict, **kwargs)
