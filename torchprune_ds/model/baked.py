"""A mask that is written into the weight, with the removed values kept for the way back.

The module stays a plain one. All that remembers the mask is a note on it.
"""

import torch
from torch import Tensor

from ..kernels.bits import unpack_bits
from ..sharding import gathered
from .selectors import check_maskable
from .targets import Site, Target


@torch.no_grad()
def bake_reversibly(target: Target, bits: Tensor) -> None:
    weight = target.site.weight
    dropped = ~unpack_bits(bits.to(weight.device), weight.shape)
    baked = {"bits": bits, "shape": tuple(weight.shape), "removed": weight[dropped].cpu()}
    for site in target.sites:
        site.note(baked=baked)
    weight.masked_fill_(dropped, 0)


def unbaked(site: Site) -> Tensor:
    """W, whole, with the removed values back wherever it is still zero."""
    weight = gathered(site.weight.detach())
    if not site.is_baked:
        return weight
    dropped, removed = _removed(site, weight)
    return torch.where(dropped & (weight == 0), removed, weight)


def check_reversible(name: str, site: Site) -> None:
    if "baked" not in site.notes:
        return
    check_maskable(name, site)
    if not site.is_baked or _is_overwritten(site):
        raise ValueError(
            f"{name} was written to after its ticket was loaded, so there is no way back; load "
            "the base model again, or call torchprune_ds.remove to keep the model as it is"
        )


@torch.no_grad()
def unbake(site: Site) -> None:
    if "baked" in site.notes:
        site.weight.copy_(unbaked(site))
        site.forget("baked")


def _is_overwritten(site: Site) -> bool:
    dropped, removed = _removed(site, site.weight)
    return bool((dropped & (site.weight != 0) & (site.weight != removed)).any())


def _removed(site: Site, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Where values were removed, and those values in their places among zeros."""
    baked = site.notes["baked"]
    dropped = ~unpack_bits(baked["bits"].to(weight.device), weight.shape)
    zeros = weight.detach().new_zeros(weight.shape)
    return dropped, zeros.masked_scatter_(dropped, baked["removed"].to(weight))
