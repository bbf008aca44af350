"""Taking masks off a model: for plain modules, or for torch's own format."""

from torch import Tensor, nn
from torch.nn.utils import prune

from .._compat import pruning_hooks
from ..masking.base import Masking
from .attach import bake, check_changeable, detach, drop_marker, sites_sharing, thaw
from .baked import unbake
from .export import current_masks
from .holders import shares_weight
from .pretrained import keep_save_pretrained_right
from .selectors import stored_targets
from .targets import NOTES, Model, Site, Target, plain_modules, targets_of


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
    for site in (site for target in targets_of(model) for site in target.sites):
        if (baked := site.baked_mask) is not None:
            sites.append((site, baked))
    for site, _ in sites:
        unbake(site)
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
        # A shrunk model stays one, and its ticket has to say so.
        sizes = Site(module, "").notes.get("sizes")
        vars(module).pop(NOTES, None)
        if sizes is not None:
            Site(module, "").note(sizes=sizes)
    keep_save_pretrained_right(model)
