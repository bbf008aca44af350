"""From a masked model to a ticket."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import unwrap
from ..files import PathLike, check_writable
from ..kernels.bits import pack_bits, unpack_bits
from ..model.export import current_masks
from ..model.fingerprints import bytes_of
from ..model.targets import Site, Target, targets_of
from ..sharding import gathered
from . import bases
from .file import ExtraEntry, MaskEntry, TensorEntry, Ticket, write_ticket
from .sources import tensors_from_elsewhere
from .state import split_state


def save_ticket(
    model: nn.Module, path: PathLike, *, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write the masks of `model`, and all that its base cannot supply, to one file, atomically.

    Weights that :func:`init_weights` drew are described by their seed. Those of the base model get
    a fingerprint, so keep that model. For a sharded model, call this on every rank.

    Args:
        model: a model with live or fixed masks, or pruned by torch. Or one from :func:`shrink`,
            whose ticket holds every tensor.
        path: the file to write.
        metadata: anything that JSON can hold. :func:`read_ticket` gives it back.
    """
    check_writable(path)
    write_ticket(ticket_of(model, metadata), path)


def ticket_of(model: nn.Module, metadata: Mapping[str, Any] | None = None) -> Ticket:
    targets = targets_of(model)
    masks = []
    for target, mask in current_masks(targets):
        _check_restorable(target, mask)
        kept = int(mask.count_nonzero())
        masks.append(MaskEntry.from_bits(target.name, mask.shape, kept, pack_bits(mask).cpu()))
    sizes = Site(unwrap(model), "").notes.get("sizes")
    if not masks and sizes is None:
        raise ValueError("the model has no masks; save its ticket before calling remove")
    by_name = {mask.name: mask for mask in masks}
    tensors, extras = split_state(model)
    extra_entries = [ExtraEntry.of(key, value) for key, value in extras.items()]
    if sizes is None:
        base, elsewhere = tensors_from_elsewhere(model, targets, tensors, set(by_name))
    else:
        base, elsewhere = bases.describe(model), {}
        base = base and dataclasses.replace(base, name=None)
    entries = [elsewhere.get(k) or _stored(k, t, by_name.get(k)) for k, t in tensors.items()]
    return Ticket(masks, entries, dict(metadata or {}), base, extra_entries, sizes)


def _stored(key: str, tensor: Tensor, mask: MaskEntry | None) -> TensorEntry:
    values = gathered(tensor.detach()).cpu()
    values = values.clone() if mask is None else values[unpack_bits(mask.bits(), mask.shape)]
    return TensorEntry(
        key, tensor.shape, tensor.dtype, data=bytes_of(values), is_partial=mask is not None
    )


def _check_restorable(target: Target, mask: Tensor) -> None:
    """A ticket masks a tensor for all its owners alike, after any other parametrization."""
    for site in target.sites:
        if site.masking is not None and site.chain[-1] is not site.masking:
            raise ValueError(f"{target.name} has a parametrization above its mask; add it before")
        if len(target.sites) > 1:
            own = Target({target.name: site}).mask
            if own is None or not torch.equal(own, mask):
                raise ValueError(f"{target.name} is tied, but its owners' masks differ; mask all")
