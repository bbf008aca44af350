"""Putting a mask on a tensor and taking it off, with nothing else about the module disturbed."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from .. import torch_internals as internals
from ..kernels.portable import masked_by
from ..sharding import gathered, is_sharded
from .base import FixedMask, Masking
from .targets import Site, evaluate, parameter_order


class Marker(internals.NamedPruningHook):
    """The forward pre-hook through which ``torch.nn.utils.prune`` sees a live mask."""

    def __init__(self, site: Site, order: list[str]) -> None:
        super().__init__(site.attribute)
        self.module = site.module
        self.order = order

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        """The parametrization does the masking."""

    def add_pruning_method(self, method: prune.BasePruningMethod) -> None:
        # Torch takes the old hook off before it calls this.
        self.module.register_forward_pre_hook(self)
        raise RuntimeError(
            f"{Site(self.module, self.name)} has a live mask, which torch's pruning cannot "
            "build on; call torchprune_ds.to_prune(model) first"
        )

    def remove(self, module: nn.Module) -> None:
        """``prune.remove`` calls this and then deletes the hook.

        A tied tensor is baked for all its owners at once. The others keep their markers, so that a
        loop of ``prune.remove`` over every owner still works.
        """
        site = Site(module, self.name)
        if site.masking is not None:
            check_unsharded(site)
            bake(sites_sharing(site), site.masking.mask)


def sites_sharing(site: Site) -> list[Site]:
    masking = site.masking
    assert masking is not None
    others = [Site(marker.module, marker.name) for marker in masking.markers]
    return [s for s in dict.fromkeys([site, *others]) if s.masking is masking]


def check_unsharded(site: Site) -> None:
    """FSDP keeps its own references to the parameters, and sometimes its own class."""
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


def attach(sites: list[Site], masking: Masking) -> None:
    """Mask the tensor at all its `sites`. A mask that is already there gives way."""
    for site in sites:
        if site.masking is not None:
            detach(site)
        module, order = site.module, parameter_order(site.module)
        if site.torch_mask is not None:
            _undo_torch_pruning(site)
        drop_marker(site)
        internals.give_own_class(module)
        # `unsafe` skips torch's trial evaluations, which would advance spectral_norm's iteration.
        parametrize.register_parametrization(module, site.attribute, masking, unsafe=True)
        internals.give_own_class(module)
        masking.markers.append(Marker(site, order))
        module.register_forward_pre_hook(masking.markers[-1])
        (let_train if masking.train_weights else freeze)(site)


def detach(site: Site) -> None:
    """Take the mask off and leave W as it is. The marker stays, for its caller to drop."""
    module, masking, order = site.module, site.masking, parameter_order(site.module)
    assert masking is not None
    internals.drop_parametrization(module, site.attribute, list(site.chain).index(masking))
    parameters = internals.own_parameters(module)
    for name in order:
        if name in parameters:
            parameters[name] = parameters.pop(name)
    internals.refresh_weight_lists(module)
    masking.release()
    thaw(site)


def drop_marker(site: Site) -> None:
    hook = internals.pruning_hooks(site.module).get(site.attribute)
    if isinstance(hook, Marker):
        internals.drop_pre_hook(site.module, hook)


def baked_originals(site: Site, mask: Tensor) -> list[Tensor] | None:
    """Stored tensors that give W ⊙ H with no mask, or None if the layer cannot express it."""
    wanted = masked_by(gathered(site.weight.detach()), mask)
    values: Any = wanted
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


def bake(sites: list[Site], mask: Tensor) -> None:
    """Make `mask` permanent. Where the stored tensors cannot hold it, a constant mask stays."""
    baked = baked_originals(sites[0], mask)
    for site in sites:
        if baked is None:
            masking, index = site.masking, len(site.beneath)
            assert masking is not None
            site.chain[index] = FixedMask.of(mask, train_weights=True)
            masking.release()
            thaw(site)
        else:
            detach(site)
        site.forget("recipe", "trained")
    if baked is not None:
        with torch.no_grad():
            for original, value in zip(sites[0].originals.values(), baked, strict=True):
                original.copy_(value)


def _undo_torch_pruning(site: Site) -> None:
    """Bring back the unpruned weights, so that training can revive an entry."""
    name = site.attribute + "_mask"
    setattr(site.module, name, torch.ones_like(getattr(site.module, name)))
    prune.remove(site.module, site.attribute)
