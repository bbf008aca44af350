"""From a masked model to a ticket."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..files import PathLike
from ..kernels.bits import pack_bits
from ..model.export import current_masks
from ..model.targets import Site, Target, targets_of
from ..model.weights import draw
from ..sharding import gathered
from .file import MaskEntry, TensorEntry, Ticket, bytes_of, write_ticket
from .identity import DTYPES, distinct_tensors, fingerprint


def save_ticket(
    model: nn.Module, path: PathLike, *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write the masks of `model`, its buffers and its trained parameters to one file, atomically.

    Frozen weights are not stored. Those that :func:`init_weights` drew are described by their seed,
    and any others by a fingerprint, so keep the base model. For a sharded model, call this on
    every rank.

    Args:
        model: a model with live or fixed masks, or pruned by torch.
        path: the file to write.
        metadata: anything that JSON can hold. :func:`read_ticket` gives it back.
    """
    targets = targets_of(model)
    masks = []
    for target, mask in current_masks(targets):
        _check_restorable(target, mask)
        kept = int(mask.count_nonzero())
        masks.append(MaskEntry.from_bits(target.name, mask.shape, kept, pack_bits(mask).cpu()))
    if not masks:
        raise ValueError("the model has no masks; save its ticket before calling remove")
    entries = _describe_tensors(model, targets, {mask.name for mask in masks})
    write_ticket(Ticket(masks, entries, dict(metadata or {})), path)


def _describe_tensors(
    model: nn.Module, targets: list[Target], masked: set[str]
) -> list[TensorEntry]:
    owners = {id(t): target for target in targets for t in target.site.originals.values()}
    tensors = distinct_tensors(model)
    seeded: dict[str, TensorEntry] = {}
    frozen = {}
    for key, tensor in tensors.items():
        if (owner := owners.get(id(tensor))) is None:
            continue
        if entry := _seeded_entry(key, tensor, owner):
            seeded[key] = entry
        elif not _may_have_trained(owner.site, tensor):
            frozen[key] = owner
    # A seed is claimed only if no masked weight has to come from anywhere else. The ticket is then
    # the whole model, and stores the few frozen tensors that the seed does not give.
    needs_base = not seeded or any(owner.name in masked for owner in frozen.values())
    entries = []
    for key, tensor in tensors.items():
        entry = TensorEntry(key, tensor.shape, tensor.dtype)
        if key in seeded and not needs_base:
            entry = seeded[key]
        elif needs_base and (key in frozen or key in seeded):
            whole = gathered(tensor)
            entry.fingerprints = [fingerprint(whole, dtype) for dtype in DTYPES]
        else:
            entry.data = bytes_of(gathered(tensor).detach().cpu().clone())
        entries.append(entry)
    return entries


def _may_have_trained(site: Site, tensor: Tensor) -> bool:
    if site.notes.get("trained"):
        return True
    return tensor.requires_grad and (site.masking is None or site.masking.train_weights)


def _seeded_entry(key: str, tensor: Tensor, owner: Target) -> TensorEntry | None:
    """Trust no note: draw the tensor again and compare, allowing for a cast since."""
    recipe = next((s.notes["recipe"] for s in owner.sites if "recipe" in s.notes), None)
    if recipe is None:
        return None
    drawn, actual = draw(recipe, tensor.shape), gathered(tensor).detach().cpu()
    for dtype in DTYPES:
        if torch.equal(drawn.to(dtype).to(actual.dtype), actual):
            return TensorEntry(key, tensor.shape, dtype, recipe=recipe)
    return None


def _check_restorable(target: Target, mask: Tensor) -> None:
    """A ticket masks a tensor for all its owners alike, after any other parametrization."""
    for site in target.sites:
        if site.masking is not None and site.chain[-1] is not site.masking:
            raise ValueError(f"{target.name} has a parametrization above its mask; add it before")
        if len(target.sites) > 1:
            own = Target({target.name: site}).mask
            if own is None or not torch.equal(own, mask):
                raise ValueError(f"{target.name} is tied, but its owners' masks differ; mask all")
