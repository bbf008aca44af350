"""Where a loader will get each tensor: from a seed, from the base model, or from the ticket."""

import dataclasses

import torch
from torch import Tensor, nn

from ..model.baked import unbaked
from ..model.fingerprints import DTYPES, fingerprint_of, has_fingerprint
from ..model.freshness import fresh_layers
from ..model.targets import Site, Target
from ..model.weights import draw
from ..sharding import gathered
from . import bases
from .file import Base, TensorEntry

# Averaging a frozen weight with itself moves it by rounding, which is no reason to store it.
DRIFT = 1e-5

# Tensors of the plain model by their keys, each with its owner.
Owned = dict[str, tuple[Tensor, Target]]


def tensors_from_elsewhere(
    model: nn.Module, targets: list[Target], tensors: dict[str, Tensor], masked: set[str]
) -> tuple[Base | None, dict[str, TensorEntry]]:
    """The base, and an entry for each of `tensors` that the ticket need not store."""
    owners = {id(t): target for target in targets for t in target.site.originals.values()}
    seeded: dict[str, TensorEntry] = {}
    frozen: Owned = {}
    for key, tensor in tensors.items():
        if (owner := owners.get(id(tensor))) is None:
            continue
        if entry := _seeded_entry(key, tensor, owner):
            seeded[key] = entry
        elif not _may_have_trained(owner.site, tensor):
            frozen[key] = tensor, owner
    base = bases.describe(model)
    unnamed = base and dataclasses.replace(base, name=None)
    # If a seed gives every masked weight, the few other tensors make the ticket the whole model.
    if not frozen or (seeded and not any(owner.name in masked for _, owner in frozen.values())):
        return unnamed, seeded
    copies = bases.local_copies(base) if base else ()
    offers = [(copy, _supplied_by(state, frozen)) for copy, state in copies]
    if offers:
        base, supplied = max(offers, key=lambda offer: len(offer[1]))
        # Constants such as a norm's scales agree between any two models.
        if any(len(entry.shape) > 1 for entry in supplied.values()):
            return base, seeded | supplied
        if base.library == "transformers":
            return unnamed, seeded
    fresh = fresh_layers(targets)
    # Timm names a checkpoint even in a model that did not load it.
    if base is not None and base.library == "timm" and (offers or fresh is None):
        base = unnamed
    return base, seeded | _presumably_supplied(frozen, fresh or set())


def _supplied_by(state: dict[str, Tensor], frozen: Owned) -> dict[str, TensorEntry]:
    """Those that a copy of the base model holds, wherever a mask keeps them."""
    entries = {}
    for key, (tensor, owner) in frozen.items():
        ours, theirs = _whole(tensor, owner).cpu(), state.get(key)
        if theirs is None or theirs.shape != ours.shape:
            continue
        theirs = theirs.to(ours.dtype)
        if _agree(ours, theirs):
            entries[key] = _fingerprinted(key, theirs)
    return entries


def _presumably_supplied(frozen: Owned, fresh: set[nn.Module]) -> dict[str, TensorEntry]:
    """With no copy to look at, the base is taken to be the model as it was masked."""
    # A plain checkpoint that was loaded under the masks has taken the base's place.
    reloaded = any("reloaded" in owner.site.notes for _, owner in frozen.values())
    entries = {}
    for key, (tensor, owner) in frozen.items():
        whole, earlier = _whole(tensor, owner), owner.site.fingerprint_when_frozen(tensor)
        changed = earlier is not None and not reloaded and not has_fingerprint(whole, earlier)
        # Loading a ticket has shown that the base holds the tensor.
        is_fresh = owner.site.module in fresh and "loaded" not in owner.site.notes
        if not changed and not is_fresh:
            entries[key] = _fingerprinted(key, whole)
    return entries


def _whole(tensor: Tensor, owner: Target) -> Tensor:
    return gathered(tensor.detach()) if owner.site.beneath else unbaked(owner.site)


def _fingerprinted(key: str, tensor: Tensor) -> TensorEntry:
    return TensorEntry(key, tensor.shape, tensor.dtype, fingerprint=fingerprint_of(tensor))


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return torch.equal(ours, theirs) or torch.allclose(ours, theirs, rtol=DRIFT, atol=0)


def _may_have_trained(site: Site, tensor: Tensor) -> bool:
    if site.notes.get("trained"):
        return True
    return tensor.requires_grad and (site.masking is None or site.masking.train_weights)


def _seeded_entry(key: str, tensor: Tensor, owner: Target) -> TensorEntry | None:
    """Trust no note: draw the tensor again and compare, allowing for a cast since."""
    recipe = next((s.notes["recipe"] for s in owner.sites if "recipe" in s.notes), None)
    if recipe is None:
        return None
    drawn, actual = draw(recipe, tensor.shape), _whole(tensor, owner).cpu()
    for dtype in DTYPES:
        if _agree(actual, drawn.to(dtype).to(actual.dtype)):
            return TensorEntry(key, tensor.shape, dtype, recipe=recipe)
    return None
