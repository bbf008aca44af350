"""From a ticket onto a model, and off again. Every check precedes the first change."""

import torch
from torch import Tensor, nn

from .._compat import unwrap
from ..files import PathLike
from ..masking.base import FixedMask
from ..masking.learned import LearnedMask
from ..model.attach import attach, check_changeable, detach, drop_marker, freeze, thaw
from ..model.export import changeable_targets, keep_save_pretrained_right
from ..model.selectors import check_maskable, stored_targets
from ..model.targets import Model, Site, Target
from ..model.weights import draw
from .file import Ticket, TicketError, dtype_name, read_ticket
from .identity import DTYPES, distinct_tensors, has_fingerprint


def load_ticket(model: Model, path: PathLike) -> Model:
    """Restore a saved result in `model`, in place.

    A plain model gets fixed masks and no scores, and keeps its base weights: load another ticket
    to switch tasks, or call :func:`unload_ticket`. A double-scored model gets scores that give the
    ticket's masks, ready for more training. A seeded ticket also overwrites the weights.

    Raises:
        TicketError: if the file is damaged, or was made for another architecture or other weights.
            The model is then unchanged.
    """
    ticket = read_ticket(path)
    targets = {target.name: target for target in stored_targets(model)}
    for target in targets.values():
        check_changeable(target.site)
    tensors = distinct_tensors(model)
    _check_architecture(ticket, targets, tensors)
    live = _checked_live_methods(ticket, targets)
    _check_base(ticket, tensors | _root(model).notes.get("base", {}))
    bits = [mask.bits() for mask in ticket.masks]

    unload_ticket(model)
    _write_tensors(ticket, model, list(targets.values()), tensors, is_live=bool(live))
    for entry, packed in zip(ticket.masks, bits, strict=True):
        target = targets[entry.name]
        weight = target.site.weight
        fixed = FixedMask(packed.to(weight.device), entry.shape)
        if live:
            live[entry.name].restart(weight, fixed.mask)
        else:
            attach(target.sites, fixed)
    for budget in {method.budget for method in live.values() if method.budget is not None}:
        budget.renew()
    keep_save_pretrained_right(model)
    return model


def unload_ticket(model: Model) -> Model:
    """Take fixed masks off and put back what the last :func:`load_ticket` overwrote, in place.

    Weights that a seeded ticket drew stay, and so do live masks.
    """
    for target in changeable_targets(model):
        for site in target.sites:
            if isinstance(site.masking, FixedMask):
                detach(site)
                drop_marker(site)
            if site.notes.get("loaded"):
                site.forget("trained", "loaded")
                thaw(site)
    if base := _root(model).notes.get("base"):
        tensors = distinct_tensors(model)
        with torch.no_grad():
            for key, value in base.items():
                tensors[key].copy_(value)
    _root(model).forget("base")
    return model


def _root(model: nn.Module) -> Site:
    """A place for notes about the model as a whole."""
    return Site(unwrap(model), "")


@torch.no_grad()
def _write_tensors(
    ticket: Ticket,
    model: nn.Module,
    targets: list[Target],
    tensors: dict[str, Tensor],
    is_live: bool,
) -> None:
    sites = {id(t): target.site for target in targets for t in target.site.originals.values()}
    base = {}
    for entry in ticket.tensors:
        tensor = tensors[entry.name]
        site = sites.get(id(tensor))
        if entry.recipe is not None:
            tensor.copy_(draw(entry.recipe, entry.shape).to(entry.dtype))
        elif entry.data is not None:
            base[entry.name] = tensor.detach().to("cpu", copy=True)
            tensor.copy_(entry.value())
        if site is None:
            continue
        if entry.recipe is not None:
            site.note(recipe=entry.recipe)
        if entry.data is not None:
            site.note(trained=True)
        if not is_live:
            site.note(loaded=True)
            if entry.data is None:
                freeze(site)
    _root(model).note(base=base)


def _check_architecture(
    ticket: Ticket, targets: dict[str, Target], tensors: dict[str, Tensor]
) -> None:
    def refuse(problem: str) -> TicketError:
        return TicketError(f"the ticket is for another architecture: {problem}")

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
    for mask in ticket.masks:
        target = targets.get(mask.name)
        check(mask.name, mask.shape, None if target is None else target.site.weight)
        check_maskable(mask.name, targets[mask.name].site)


def _check_base(ticket: Ticket, tensors: dict[str, Tensor]) -> None:
    for entry in ticket.tensors:
        tensor = tensors[entry.name]
        if entry.fingerprints is not None and not has_fingerprint(tensor.detach(), entry):
            hint = "load the base model that it was made from"
            if entry.dtype != tensor.dtype:
                hint += f", in float32 or {dtype_name(entry.dtype)}"
            raise TicketError(f"the ticket is for other weights: {entry.name} differs; {hint}")


def _checked_live_methods(ticket: Ticket, targets: dict[str, Target]) -> dict[str, LearnedMask]:
    """The model's live masks, if they can take on the ticket's."""
    kept = {mask.name: mask.kept for mask in ticket.masks}
    live = {}
    for name, target in targets.items():
        if isinstance(target.site.masking, LearnedMask):
            live[name] = target.site.masking
        elif target.site.torch_mask is not None:
            raise TicketError(f"torch has pruned {name}; load the ticket into an unpruned model")
    advice = "load it into the plain model, and call double_score afterwards to train on"
    if live and (odd := sorted(live.keys() ^ kept.keys())):
        raise TicketError(f"only one of the ticket and the model masks {odd[0]}; {advice}")
    offered: dict[object, int] = {}
    for name, method in live.items():
        offered[method.budget or method] = offered.get(method.budget or method, 0) + kept[name]
    for name, method in live.items():
        holder = method.budget or method
        if method.competitors is None and offered[holder] != holder.keep:
            raise TicketError(
                f"the amount on {name} keeps {holder.keep} entries where the ticket keeps "
                f"{offered[holder]}; {advice}"
            )
    return live
