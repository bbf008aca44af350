"""From masked channels to a model that is really smaller."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._compat import unwrap
from ..channels.configs import config_changes, has_config
from ..channels.cuts import Cuts
from ..channels.layout import Layout
from ..channels.proof import first_mismatch
from ..channels.survey import channels_of, survey
from ..model.export import masks
from ..model.removal import remove
from ..model.resizing import stored_tensors
from ..model.targets import Model, Site
from ..training.calls import call_for


@torch.inference_mode(False)
def shrink(model: Model, example: Any = None) -> Model:
    """Return a plain copy of `model` without the channels and heads that no layer reads.

    The copy is run beside `model` on the example, layer by layer, before it is returned.

    Args:
        model: masked with ``pattern="channels"``, or with such a ticket loaded. It is unchanged.
            Without masks, channels go if the weights that read them are all zero.
        example: a batch, as for :func:`compress`. By default, the one it was masked with.

    Raises:
        RuntimeError: if the two differ. It names the first layer where they do.

    Example:
        >>> import torchprune_ds as tds
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> example = torch.ones(1, 4)
        >>> model = tds.double_score(model, pattern="channels", amount=0.4, example=example)
        >>> shrink(model)[0]
        Linear(in_features=4, out_features=4, bias=True)
    """
    plain, found = unwrap(model), masks(model)
    notes = Site(plain, "").notes
    if example is None and not notes.get("example"):
        raise ValueError("shrink needs an input of the model; pass a batch as example=")
    call = notes["example"][0] if example is None else call_for(plain, example)
    small: Any = remove(copy.deepcopy(plain))
    layout = survey(small, call)
    kept = _units_that_are_read(layout, found, stored_tensors(small))
    if kept.all():
        raise ValueError(
            'no whole channel is masked, so nothing can be cut; prune with pattern="channels"'
        )
    described, cuts = channels_of(small, layout, set()).describe(kept), Cuts.of(layout, kept)
    if has_config(small):
        settings = config_changes(small, layout, kept) or {}
        cuts.sizes |= {f"config.{key}": value for key, value in settings.items()}
    cuts.apply(small)
    if problem := first_mismatch(plain, small, cuts, call):
        raise RuntimeError(f"the shrunk model would differ from the masked one: {problem}")
    Site(small, "").note(widths=(described, []), sizes=notes.get("sizes", {}) | cuts.sizes)
    return small


def _units_that_are_read(
    layout: Layout, found: dict[str, Tensor], weights: dict[str, Tensor]
) -> Tensor:
    sizes = [group.size for group in layout.groups]
    kept = torch.zeros(sum(sizes) + 1, dtype=torch.bool, device="cpu")
    for name, axis, units, reads in layout.slices():
        if reads:
            # Beside masks, a zero that is there by chance must not spoil a chosen width.
            whole = torch.ones_like(weights[name], dtype=torch.bool)
            mask = found.get(name, whole) if found else weights[name] != 0
            kept[units[mask.movedim(axis, 0).flatten(1).any(1).cpu()]] = True
    for flags in kept[:-1].split(sizes):
        flags[0] |= ~flags.any()
    return kept[:-1]
