"""Reading a masked model without changing it: scores, masks and plain state dicts."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._compat import plain_name, unwrap
from ..masking.learned import LearnedMask
from ..sharding import gathered, reshard
from .attach import (
    baked_originals,
)
from .targets import Site, Target, join, targets_of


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
