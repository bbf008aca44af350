"""From a ticket onto a model, and off again. Every check precedes the first change."""

import copy
import operator
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import unwrap
from ..files import PathLike
from ..kernels.bits import unpack_bits
from ..masking.base import FixedMask
from ..masking.learned import LearnedMask
from ..model.attach import attach, check_changeable, detach, drop_marker, freeze, thaw
from ..model.baked import bake_reversibly, check_reversible, unbake, unbaked
from ..model.export import current_masks
from ..model.fingerprints import DTYPES, has_fingerprint
from ..model.pretrained import keep_save_pretrained_right
from ..model.removal import changeable_targets
from ..model.replicas import Replica
from ..model.resizing import holders_of_sizes, resize, stored_tensors
from ..model.selectors import check_maskable, stored_targets
from ..model.targets import Model, Site, Target
from ..model.weights import draw
from ..patterns.entries import Entries
from .file import Ticket, TicketError, dtype_name, read_ticket
from .state import set_extras, split_state


def load_ticket(model: Model, path: PathLike) -> Model:
    """Restore a saved result in `model`, in place.

    A plain model stays plain and holds W ⊙ H. The values that were removed are kept aside: load
    another ticket to switch tasks, or call :func:`unload_ticket`. A double-scored model gets scores
    that give the ticket's masks, ready for more training. The ticket of a shrunk model shrinks
    `model` for good.

    Raises:
        TicketError: if the file is damaged, or was made for another architecture or other weights.
            The model is then unchanged.
    """
    return apply_ticket(model, read_ticket(path))


def check_fit(model: nn.Module, ticket: Ticket) -> None:
    """Whether the model has the ticket's architecture, and its base's weights under any other."""
    targets = stored_targets(model)
    tensors, extras = split_state(model)
    _check_architecture(ticket, {target.name: target for target in targets}, tensors, extras)
    sites, overwritten = _sites_by_tensor(targets), _root(model).notes.get("base", {})
    for entry in ticket.tensors:
        if entry.fingerprint is None:
            continue
        tensor, site = tensors[entry.name], sites.get(id(tensors[entry.name]))
        tensor = overwritten.get(
            entry.name, tensor if site is None or site.beneath else unbaked(site)
        )
        if not has_fingerprint(tensor, entry.fingerprint):
            hint = "load the base model that it was made from"
            if entry.dtype != tensor.dtype:
                hint += f", in float32 or {dtype_name(entry.dtype)}"
            raise _mismatch(ticket, f"other weights: {entry.name} differs; {hint}")


def apply_ticket(model: Model, ticket: Ticket) -> Model:
    if ticket.sizes is None:
        return _apply(model, ticket)
    if any(current_masks(stored_targets(model))):
        raise TicketError("the ticket is of a shrunk model; load it into a model without masks")
    # The trial's tensors share memory with the model's, so it gets new ones throughout.
    for each in (Replica(unwrap(model)).module, unwrap(model)):
        _resize(each, ticket, renew_all=each is not unwrap(model))
        _apply(each, ticket)
    _root(model).forget("base", "extras")
    _root(model).note(sizes=ticket.sizes)
    return model


def _resize(model: nn.Module, ticket: Ticket, renew_all: bool) -> None:
    """Give the model the ticket's sizes. It can only become smaller."""
    tensors, holders, values = stored_tensors(model), holders_of_sizes(model), {}
    for entry in (entry for entry in ticket.tensors if entry.name in tensors):
        old = tensors[entry.name]
        fits = old.dim() == len(entry.shape) and all(map(operator.le, entry.shape, old.shape))
        if fits and (renew_all or old.shape != entry.shape):
            values[entry.name] = old.new_zeros(entry.shape)
    for name in ticket.sizes or ():
        path, _, attribute = name.rpartition(".")
        holder = holders.get(path)
        # A configuration may leave a size unset.
        kinds = (int,) if isinstance(holder, nn.Module) else (int, NoneType)
        if (
            holder is None
            or attribute[:1] == "_"
            or type(getattr(holder, attribute, "")) not in kinds
        ):
            raise _mismatch(ticket, f"another architecture: the model has no size {name}")
    resize(model, values, ticket.sizes or {})


def _apply(model: Model, ticket: Ticket) -> Model:
    targets = {target.name: target for target in stored_targets(model)}
    for name, target in targets.items():
        check_changeable(target.site)
        check_reversible(name, target.site)
    check_fit(model, ticket)
    live = _checked_live_methods(ticket, targets)
    (tensors, extras), sites = split_state(model), _sites_by_tensor(list(targets.values()))
    bits = {mask.name: mask.bits() for mask in ticket.masks}
    base_extras = _root(model).notes.get("extras") or copy.deepcopy(extras)
    _set_extras_or_none(model, {extra.name: extra.value() for extra in ticket.extras}, extras)

    _root(model).forget("extras")
    unload_ticket(model)
    _root(model).note(extras=base_extras, base=_write_tensors(ticket, tensors, bits))
    _take_note(ticket, tensors, sites, is_live=bool(live))
    for name, packed in bits.items():
        site = targets[name].site
        fixed = FixedMask(packed.to(site.weight.device), site.weight.shape)
        if live:
            live[name].restart(site.weight, fixed.mask)
        elif site.chain:
            # The stored tensors of another parametrization may be unable to hold W ⊙ H.
            attach(targets[name].sites, fixed)
        else:
            bake_reversibly(targets[name], packed)
            freeze(site)
    for budget in {method.budget for method in live.values() if method.budget is not None}:
        budget.renew()
    keep_save_pretrained_right(model)
    return model


def unload_ticket(model: Model) -> Model:
    """Take fixed masks off and put back what the last :func:`load_ticket` overwrote, in place.

    Live masks stay. So do the weights of a ticket that was a whole model from a seed.
    """
    targets = changeable_targets(model)
    for target in targets:
        check_reversible(target.name, target.site)
    for site in (site for target in targets for site in target.sites):
        unbake(site)
        if isinstance(site.masking, FixedMask):
            detach(site)
            drop_marker(site)
            site.forget("fingerprints")
        if site.notes.get("loaded"):
            site.forget("trained", "loaded", "fingerprints")
            thaw(site)
    if base := _root(model).notes.get("base"):
        tensors, _ = split_state(model)
        with torch.no_grad():
            for key, value in base.items():
                tensors[key].copy_(value)
    set_extras(model, _root(model).notes.get("extras", {}))
    _root(model).forget("base", "extras")
    keep_save_pretrained_right(model)
    return model


def _root(model: nn.Module) -> Site:
    """A place for notes about the model as a whole."""
    return Site(unwrap(model), "")


def _sites_by_tensor(targets: list[Target]) -> dict[int, Site]:
    return {id(t): target.site for target in targets for t in target.site.originals.values()}


def _set_extras_or_none(model: nn.Module, extras: dict[str, Any], current: dict[str, Any]) -> None:
    """A module may refuse its extra state, so this comes first, and is undone if one does."""
    current = copy.deepcopy(current)
    try:
        set_extras(model, extras)
    except BaseException:
        set_extras(model, current)
        raise


@torch.no_grad()
def _write_tensors(
    ticket: Ticket, tensors: dict[str, Tensor], bits: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Returns the values to put back."""
    overwritten, needs_base = {}, ticket.needs_base
    for entry in ticket.tensors:
        tensor = tensors[entry.name]
        if entry.data is not None or (entry.recipe is not None and needs_base):
            overwritten[entry.name] = tensor.detach().to("cpu", copy=True)
        if entry.recipe is not None:
            tensor.copy_(draw(entry.recipe, entry.shape).to(entry.dtype))
        elif entry.is_partial:
            mask = unpack_bits(bits[entry.name].to(tensor.device), entry.shape)
            tensor[mask] = entry.value().to(tensor)
        elif entry.data is not None:
            tensor.copy_(entry.value())
    return overwritten


def _take_note(
    ticket: Ticket, tensors: dict[str, Tensor], sites: dict[int, Site], is_live: bool
) -> None:
    """Remember where each parameter came from, for the next ticket that is saved."""
    for entry in ticket.tensors:
        if (site := sites.get(id(tensors[entry.name]))) is None:
            continue
        if entry.recipe is not None:
            site.note(recipe=entry.recipe)
        if entry.data is not None:
            site.note(trained=True)
        if not is_live:
            site.note(loaded=True)
            if entry.data is None:
                freeze(site)
            if entry.fingerprint is not None and not site.beneath:
                site.note(fingerprints=[entry.fingerprint])


def _mismatch(ticket: Ticket, problem: str) -> TicketError:
    origin = "" if ticket.base is None else f". It was made from {str(ticket.base)!r}"
    return TicketError(f"the ticket is for {problem}{origin}")


def _check_architecture(
    ticket: Ticket, targets: dict[str, Target], tensors: dict[str, Tensor], extras: dict[str, Any]
) -> None:
    def refuse(problem: str) -> TicketError:
        return _mismatch(ticket, f"another architecture: {problem}")

    def check(name: str, shape: torch.Size, tensor: Tensor | None) -> None:
        if tensor is None:
            raise refuse(f"the model has no {name}")
        if tensor.shape != shape:
            raise refuse(f"{name} is {tuple(shape)} in it and {tuple(tensor.shape)} in the model")

    for entry in ticket.tensors:
        check(entry.name, entry.shape, tensors.get(entry.name))
        dtype = tensors[entry.name].dtype
        if entry.dtype != dtype and not {entry.dtype, dtype} <= {*DTYPES, torch.float64}:
            raise refuse(f"{entry.name} is {entry.dtype} in it and {dtype} in the model")
    known = {entry.name for entry in ticket.tensors}
    for name in tensors:
        if name not in known:
            raise refuse(f"it has no {name}")
    if odd := sorted(extras.keys() ^ {extra.name for extra in ticket.extras}):
        raise refuse(f"only one of it and the model has {odd[0]}")
    for mask in ticket.masks:
        target = targets.get(mask.name)
        check(mask.name, mask.shape, None if target is None else target.site.weight)
        check_maskable(mask.name, targets[mask.name].site)


def _checked_live_methods(ticket: Ticket, targets: dict[str, Target]) -> dict[str, LearnedMask]:
    """The model's live masks, if they can take on the ticket's."""
    masks = {mask.name: mask for mask in ticket.masks}
    live = {}
    for name, target in targets.items():
        if isinstance(target.site.masking, LearnedMask):
            live[name] = target.site.masking
        elif target.site.torch_mask is not None:
            raise TicketError(f"torch has pruned {name}; load the ticket into an unpruned model")
    advice = "load it into the plain model, and call double_score afterwards to train on"
    if live and (odd := sorted(live.keys() ^ masks.keys())):
        raise TicketError(f"only one of the ticket and the model masks {odd[0]}; {advice}")
    offered: dict[object, int] = {}
    for name, method in live.items():
        entry, pattern, holder = masks[name], method.pattern, method.budget or method
        if type(pattern) is not Entries and not pattern.allows(
            unpack_bits(entry.bits(), entry.shape)
        ):
            raise TicketError(f"the mask of {name} does not have the pattern {pattern}; {advice}")
        offered[holder] = offered.get(holder, 0) + entry.kept
    for name, method in live.items():
        holder = method.budget or method
        kept = holder.keep * method.pattern.unit_size
        if method.competitors is None and offered[holder] != kept:
            raise TicketError(
                f"the amount on {name} keeps {kept} entries where the ticket keeps "
                f"{offered[holder]}; {advice}"
            )
    return live
