"""A model's parameters as the plain model names them, whatever has been put on top of them."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from .._compat import own_parameters, plain_name, pruning_hooks, unwrap
from ..kernels.bits import unpack_bits
from ..masking.base import Masking
from ..sharding import gathered
from .fingerprints import Fingerprint

Model = TypeVar("Model", bound=nn.Module)
Stack = nn.ModuleList | nn.Sequential

# A module attribute made of built-in types and tensors, so a plain model's pickle never needs us.
NOTES = "_torchprune_ds"


@dataclass(frozen=True)
class Site:
    """One tensor attribute of one module."""

    module: nn.Module
    attribute: str

    def __str__(self) -> str:
        return f"{parametrize.type_before_parametrizations(self.module).__name__}.{self.attribute}"

    @property
    def parametrizations(self) -> parametrize.ParametrizationList:
        return self.module.parametrizations[self.attribute]  # type: ignore[index, return-value]

    @property
    def chain(self) -> list[nn.Module]:
        """The tensor's parametrizations in order, if it has any."""
        if not parametrize.is_parametrized(self.module, self.attribute):
            return []
        return list(self.parametrizations)

    @property
    def masking(self) -> Masking | None:
        found = [entry for entry in self.chain if isinstance(entry, Masking)]
        if len(found) > 1:
            raise ValueError(f"{self} has two masks; take them off with remove_parametrizations")
        return found[0] if found else None

    @property
    def torch_mask(self) -> Tensor | None:
        """The mask that ``torch.nn.utils.prune`` has put on the tensor, if it has."""
        if self.attribute + "_orig" not in own_parameters(self.module):
            return None
        return getattr(self.module, self.attribute + "_mask", None)

    @property
    def is_baked(self) -> bool:
        """Whether a ticket wrote its mask into the tensor, and that has not been resized since."""
        return "baked" in self.notes and self.notes["baked"]["shape"] == tuple(self.weight.shape)

    @property
    def baked_mask(self) -> Tensor | None:
        """The mask that a ticket wrote into the tensor, less any zeros that were overwritten."""
        if not self.is_baked:
            return None
        weight = gathered(self.weight.detach())
        mask = unpack_bits(self.notes["baked"]["bits"], weight.shape)
        return mask.to(weight.device) | (weight != 0) if is_readable(weight) else mask

    @property
    def originals(self) -> dict[str, Tensor]:
        """The stored tensors behind the attribute, by their keys in the module's state dict."""
        if not self.chain:
            key = self.attribute if self.torch_mask is None else self.attribute + "_orig"
            return {key: getattr(self.module, key)}
        chain = self.parametrizations
        names = ["original"] if chain.is_tensor else [f"original{i}" for i in range(chain.ntensors)]
        return {f"parametrizations.{self.attribute}.{n}": getattr(chain, n) for n in names}

    @property
    def beneath(self) -> list[nn.Module]:
        """Other parametrizations, such as ``weight_norm``, that run before the mask."""
        chain, masking = self.chain, self.masking
        return chain if masking is None else chain[: chain.index(masking)]

    @property
    def weight(self) -> Tensor:
        """W: the tensor that a mask here multiplies."""
        return evaluate(self.beneath, list(self.originals.values()))

    @property
    def notes(self) -> dict[str, Any]:
        """What we remember about the tensor. Reading leaves no trace on the module."""
        return vars(self.module).get(NOTES, {}).get(self.attribute, {})

    def fingerprint_when_frozen(self, original: Tensor) -> Fingerprint | None:
        noted = zip(self.originals.values(), self.notes.get("fingerprints", ()), strict=False)
        return next((fingerprint for tensor, fingerprint in noted if tensor is original), None)

    def note(self, **facts: Any) -> None:
        vars(self.module).setdefault(NOTES, {}).setdefault(self.attribute, {}).update(facts)

    def forget(self, *facts: str) -> None:
        for fact in facts:
            self.notes.pop(fact, None)
        if not self.notes:
            vars(self.module).get(NOTES, {}).pop(self.attribute, None)
        if not vars(self.module).get(NOTES):
            vars(self.module).pop(NOTES, None)


@dataclass
class Target:
    """One parameter, with every name and every place that ties give it."""

    named_sites: dict[str, Site]

    @property
    def names(self) -> list[str]:
        return list(self.named_sites)

    @property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(self.named_sites.values()))

    @property
    def name(self) -> str:
        return next(iter(self.named_sites))

    @property
    def site(self) -> Site:
        """A masked site if there is one: masking a single layer does not reach its ties."""
        return next((site for site in self.sites if site.masking), self.sites[0])

    @property
    def is_masked_alike(self) -> bool:
        """Whether one mask, or none, serves all the sites."""
        return len({site.masking for site in self.sites}) == 1

    @property
    def mask(self) -> Tensor | None:
        """The current mask in any form, ours or torch's."""
        if self.site.masking is not None:
            return self.site.masking.mask
        masks = (site.torch_mask for site in self.sites)
        found = next((mask != 0 for mask in masks if mask is not None), None)
        return self.site.baked_mask if found is None else found


def is_quantised(tensor: Tensor) -> bool:
    # Torchao wraps its storage in what looks like floats, and bitsandbytes converts in place later.
    libraries = {cls.__module__.partition(".")[0] for cls in type(tensor).__mro__}
    wrapped = bool(libraries & {"torchao", "bitsandbytes", "optimum", "quanto"})
    return wrapped or tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1)


def is_readable(tensor: Tensor) -> bool:
    """Whether its values are at hand. An offloaded or quantised tensor's are not."""
    return tensor.layout == torch.strided and not tensor.is_meta and not is_quantised(tensor)


def derives_from(module: nn.Module, class_name: str) -> bool:
    """``isinstance`` for a third-party class, without importing its library."""
    return any(cls.__name__ == class_name for cls in type(module).__mro__)


def evaluate(parametrizations: list[nn.Module], originals: list[Tensor]) -> Tensor:
    """Run parametrizations without side effects, such as ``spectral_norm``'s power iteration."""
    values = originals
    for entry in parametrizations:
        training = entry.training
        with torch.no_grad():
            values = [entry.eval()(*map(gathered, values))]
        entry.train(training)
    return values[0]


def parameter_order(module: nn.Module) -> list[str]:
    """The module's own parameter names, in the order that they had before any masking."""
    hooks = pruning_hooks(module)
    names = list(getattr(module, "parametrizations", ()))
    for name, parameter in own_parameters(module).items():
        if parameter is not None:
            pruned = name.removesuffix("_orig")
            names.append(pruned if isinstance(hooks.get(pruned), prune.BasePruningMethod) else name)
    earlier: list[str] = next((h.order for h in hooks.values() if hasattr(h, "order")), [])
    present = set(names)
    return [name for name in dict.fromkeys([*earlier, *names]) if name in present]


def sites_of(module: nn.Module) -> list[Site]:
    return [Site(module, name) for name in parameter_order(module)]


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every path to every module, leaving out the insides of parametrizations."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
    return {
        plain_name(path + ".").removesuffix("."): module
        for path, module in unwrap(model).named_modules(remove_duplicate=False)
        if "parametrizations" not in path.split(".")
    }


def lineage(modules: dict[str, nn.Module], target: Target) -> list[nn.Module]:
    """The modules that contain every site of `target`, from the model inward."""
    parts = os.path.commonprefix([name.split(".")[:-1] for name in target.names])
    return [modules[".".join(parts[:depth])] for depth in range(len(parts) + 1)]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def group_ties(named_sites: list[tuple[str, Site]]) -> list[Target]:
    """One target for each stored tensor, under the first of its names."""
    groups: dict[tuple[int, ...], Target] = {}
    for name, site in named_sites:
        # The same original under another parametrization is another tensor.
        key = tuple(map(id, [*site.originals.values(), *site.beneath]))
        groups.setdefault(key, Target({})).named_sites[name] = site
    return list(groups.values())


def targets_of(model: nn.Module) -> list[Target]:
    modules = plain_modules(model).items()
    return group_ties([(join(p, s.attribute), s) for p, m in modules for s in sites_of(m)])
