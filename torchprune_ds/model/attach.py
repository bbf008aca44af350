"""Putting a mask on a tensor and taking it off, with nothing else about the module disturbed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from .. import _compat
from ..kernels.bits import masked_by
from ..masking.base import FixedMask, Masking
from ..patterns.budget import Budget
from ..sharding import gathered, is_sharded
from .baked import unbake
from .fingerprints import fingerprint_of
from .holders import shares_weight
from .parametrized import Chain, cannot_prune, give_own_class, weight_cache
from .selectors import check_not_offloaded
from .targets import Site, evaluate, is_readable, parameter_order


class Marker(_compat.NamedPruningHook):
    """The forward pre-hook through which ``torch.nn.utils.prune`` sees a live mask."""

    def __init__(self, site: Site, masking: Masking, order: list[str]) -> None:
        super().__init__(site.attribute)
        self.__setstate__({"module": site.module, "masking": masking, "order": order})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.module: nn.Module = state["module"]
        state["masking"].owners.append(self)

    def add_pruning_method(self, method: prune.BasePruningMethod) -> None:
        # Torch takes the old hook off before it calls this.
        self.module.register_forward_pre_hook(self)
        raise cannot_prune(Site(self.module, self.name))

    def remove(self, module: nn.Module) -> None:
        """``prune.remove`` calls this and then deletes the hook.

        A tied tensor is baked for all its masked owners at once. The others keep their markers, so
        that a loop of ``prune.remove`` over every owner still works.
        """
        site = Site(module, self.name)
        if (masking := site.masking) is not None:
            check_changeable(site)
            bake(sites_sharing(site), masking.mask_in_use(), untie=shares_weight(masking))


class BudgetHook:
    """Renews the shares before each call of a model, even one that is compiled or sharded."""

    def __init__(self, budget: Budget, model: nn.Module) -> None:
        self.__setstate__({"budget": budget, "model": model})
        model.register_forward_pre_hook(self, prepend=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.budget: Budget = state["budget"]
        self.model: nn.Module = state["model"]
        self.budget.closers.append(lambda: _compat.drop_pre_hook(self.model, self))

    def __call__(self, model: nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling() or weight_cache() is None:
            self.budget.begin_pass()
        else:
            # Any weight that is not cached yet will open a pass.
            self.budget.end_pass()


def sites_sharing(site: Site) -> list[Site]:
    masking = site.masking
    assert masking is not None
    others = [Site(owner.module, owner.name) for owner in masking.owners]
    return [s for s in dict.fromkeys([site, *others]) if s.masking is masking]


def check_changeable(site: Site) -> None:
    """FSDP and Accelerate keep their own references to the parameters."""
    if any(original.is_meta for original in site.originals.values()):
        check_not_offloaded(site.module)
    if any(map(is_sharded, site.originals.values())):
        raise RuntimeError(
            f"{site} is sharded, so its mask cannot be changed in place; "
            "load torchprune_ds.baked_state_dict(model) into a plain model"
        )


def freeze(site: Site) -> None:
    for original in site.originals.values():
        if original.requires_grad:
            original.requires_grad_(False)
            # An optimizer that holds the tensor would go on applying an old gradient.
            original.grad = None
            site.note(frozen=True)


def keep_as_it_is(site: Site) -> None:
    """Freeze, and take fingerprints by which a ticket can tell that the tensor changed later."""
    freeze(site)
    originals = site.originals.values()
    if "fingerprints" not in site.notes and all(
        type(original) is nn.Parameter and is_readable(original) for original in originals
    ):
        site.note(fingerprints=list(map(fingerprint_of, originals)))


def thaw(site: Site) -> None:
    if site.notes.get("frozen"):
        for original in site.originals.values():
            original.requires_grad_(True)
    site.forget("frozen")


def let_train(site: Site) -> None:
    """Thaw, and remember for good that the tensor may differ from the base model's."""
    thaw(site)
    if any(original.requires_grad for original in site.originals.values()):
        site.note(trained=True)


def attach(sites: list[Site], masking: Masking, are_all: bool = True) -> None:
    """Mask a tensor at `sites`, which `are_all` that hold it. A mask that is there gives way."""
    masking.shares_weight = False if are_all else None
    for site in sites:
        if site.masking is not None:
            detach(site)
        module, order = site.module, parameter_order(site.module)
        if site.torch_mask is not None:
            _undo_torch_pruning(site)
        unbake(site)
        drop_marker(site)
        give_own_class(module)
        # `unsafe` skips torch's trial evaluations, which would advance spectral_norm's iteration.
        parametrize.register_parametrization(module, site.attribute, masking, unsafe=True)
        give_own_class(module)
        site.parametrizations.__class__ = Chain
        module.register_forward_pre_hook(Marker(site, masking, order))
        (let_train if masking.train_weights else keep_as_it_is)(site)


def detach(site: Site) -> None:
    """Take the mask off and leave W as it is. The marker stays, for its caller to drop."""
    module, masking, order = site.module, site.masking, parameter_order(site.module)
    assert masking is not None
    give_own_class(module)
    if len(site.chain) > 1:
        del site.parametrizations[site.chain.index(masking)]
        site.parametrizations.__class__ = parametrize.ParametrizationList
    else:
        parametrize.remove_parametrizations(module, site.attribute, leave_parametrized=False)
    parameters = _compat.own_parameters(module)
    for name in order:
        if name in parameters:
            parameters[name] = parameters.pop(name)
    _compat.refresh_weight_lists(module)
    masking.release()
    thaw(site)


def drop_marker(site: Site) -> None:
    hook = _compat.pruning_hooks(site.module).get(site.attribute)
    if isinstance(hook, Marker):
        _compat.drop_pre_hook(site.module, hook)


def baked_originals(site: Site, mask: Tensor) -> list[Tensor] | None:
    """Stored tensors that give W ⊙ H with no mask, or None if the layer cannot express it."""
    wanted = masked_by(gathered(site.weight.detach()), mask)
    values: Tensor | Sequence[Tensor] = wanted
    for entry in reversed(site.beneath):
        if not isinstance(values, Tensor) or not hasattr(entry, "right_inverse"):
            return None
        # Some inverses, such as orthogonal's, write to their own buffers.
        if next(entry.buffers(), None) is not None:
            return None
        try:
            values = entry.right_inverse(values)  # type: ignore[operator]
        except NotImplementedError:
            return None
    originals = [values] if isinstance(values, Tensor) else list(values)
    tolerance = 8 * torch.finfo(wanted.dtype).eps
    if site.beneath and not evaluate(site.beneath, originals).allclose(wanted, tolerance, 0):
        return None
    return originals


def bake(sites: list[Site], mask: Tensor, untie: bool) -> None:
    """Make `mask` permanent. Where the stored tensors cannot hold it, a constant mask stays.

    To `untie` is to leave the stored tensors as they are, for other modules that hold them.
    """
    baked = None if untie and len(sites[0].chain) > 1 else baked_originals(sites[0], mask)
    for site in sites:
        if baked is None:
            masking, index = site.masking, len(site.beneath)
            assert masking is not None
            site.parametrizations[index] = FixedMask.of(mask, train_weights=True)
            masking.release()
            thaw(site)
        else:
            detach(site)
        site.forget("recipe", "trained", "fingerprints", "reloaded")
    if baked is not None and untie:
        own = nn.Parameter(baked[0], sites[0].weight.requires_grad)
        for site in sites:
            setattr(site.module, site.attribute, own)
    elif baked is not None:
        with torch.no_grad():
            for original, value in zip(sites[0].originals.values(), baked, strict=True):
                original.copy_(value)


def _undo_torch_pruning(site: Site) -> None:
    """Bring back the unpruned weights, so that training can revive an entry."""
    name = site.attribute + "_mask"
    setattr(site.module, name, torch.ones_like(getattr(site.module, name)))
    prune.remove(site.module, site.attribute)
