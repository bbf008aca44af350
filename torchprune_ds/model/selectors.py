"""Which parameters get a mask: the default choice, and ``include``, ``exclude`` and the rest."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Set
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from ..patterns.selection import as_mask, check_same_shape
from ..sharding import is_sharded, reshard
from .axes import Embedding, holds_experts, is_bias
from .targets import Site, Target, group_ties, is_quantised, plain_modules, sites_of, targets_of

Rule = str | type[nn.Module] | Callable[[str, nn.Module], bool]
Selector = Rule | Iterable[Rule] | None


def choose(
    model: nn.Module,
    include: Selector = None,
    exclude: Selector = None,
    keep_trainable: Selector = None,
    with_biases: bool = True,
) -> tuple[list[Target], list[Target], list[Target]]:
    """Split the parameters into those to mask, those to keep trainable, and the rest."""
    targets = stored_targets(model)
    for target in targets:
        if any(nn.parameter.is_lazy(t) for t in target.site.originals.values()):
            raise ValueError(f"{target.name} is lazy; run one forward pass to give it a shape")
    usual = {t.name for t in usual_targets(model, targets) if with_biases or not is_bias(t.site)}
    trainable = matched_by(keep_trainable, "keep_trainable", model)
    included = usual if include is None else matched_by(include, "include", model, usual)
    chosen = included - matched_by(exclude, "exclude", model) - trainable
    if not chosen:
        raise ValueError(
            "no parameter is left to mask; name some with include=, "
            f"among {', '.join(t.name for t in targets[:8]) or 'none: the model has no parameters'}"
        )
    for target in targets:
        if target.name in chosen:
            check_maskable(target.name, target.site)
    return (
        [t for t in targets if t.name in chosen],
        [t for t in targets if t.name in trainable],
        [t for t in targets if t.name not in chosen and t.name not in trainable],
    )


def matched_by(
    selector: Selector, label: str, model: nn.Module, preferred: Set[str] = frozenset()
) -> set[str]:
    """The names of the parameters that `selector` matches."""
    names: set[str] = set()
    if rules := _rules(selector, label):
        targets, modules = targets_of(model), plain_modules(model)
    for rule in rules:
        found = {t.name for t in targets if any(_matches(rule, n, modules) for n in t.names)}
        if not found:
            raise ValueError(f"{label}={rule!r} matches no parameter; {_near(rule, targets)}")
        # "encoder.*" means the encoder's usual tensors, and "*.pos_embed" means itself.
        names |= (found & preferred or found) if isinstance(rule, str | type) else found
    return names


def usual_targets(model: nn.Module, targets: list[Target]) -> list[Target]:
    """Those of `targets` that get a mask by default."""
    routers = _routers(plain_modules(model).values())
    return [
        target
        for target in targets
        if all(_masked_by_default(site) and site.module not in routers for site in target.sites)
    ]


def targets_at(pairs: list[tuple[nn.Module, str]]) -> list[Target]:
    if not pairs:
        raise ValueError("parameters is empty; list (module, name) pairs")
    sites = [Site(module, name) for module, name in pairs]
    for site in sites:
        check_maskable(str(site), site)
    return group_ties([(f"{site} (parameters[{i}])", site) for i, site in enumerate(sites)])


def check_maskable(name: str, site: Site) -> None:
    if not isinstance(site.module, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(site.module).__name__}")
    stored = dict(site.module.named_buffers(recurse=False))
    if site not in sites_of(site.module) and site.attribute not in stored:
        names = ", ".join(other.attribute for other in sites_of(site.module)) or "none"
        raise ValueError(f"{name} is not a parameter; the module's own parameters are: {names}")
    for original in site.originals.values():
        check_tensor(name, original)
    if any(original.is_meta for original in site.originals.values()):
        check_not_offloaded(site.module)
    if getattr(site.module, "max_norm", None) is not None:
        raise ValueError(f"max_norm rewrites {name} in place; build the embedding without it")


def stored_targets(model: nn.Module) -> list[Target]:
    """The targets, for a caller that is about to change them."""
    if isinstance(model, nn.Module):
        check_not_offloaded(model)
        reshard(model)
    return targets_of(model)


def check_not_offloaded(model: nn.Module) -> None:
    """Accelerate loads such weights by their old names, and only for a call of their module."""
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    if any(
        getattr(part, "offload", False) for hook in hooks for part in getattr(hook, "hooks", [hook])
    ):
        raise ValueError("the model is offloaded; put masks on, or take them off, before that")


def check_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is lazy; run one forward pass to give it a shape")
    if is_quantised(tensor):
        raise TypeError(f"{name} is quantised; mask the model first, and quantise it after remove")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; only dense tensors can be masked")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} has dtype {tensor.dtype}; only real floating point can be masked")
    if is_sharded(tensor):
        raise ValueError(f"{name} is already sharded; do this before calling fully_shard")


def lookup(targets: Iterable[Target], names: Iterable[str], label: str) -> dict[str, Target]:
    """The target behind each of the user's names, any tied name being as good as the first."""
    targets = list(targets)
    known = {name: target for target in targets for name in target.names}
    found: dict[str, Target] = {}
    for name in names:
        if name not in known:
            raise ValueError(
                f"{label} names {name!r}, which is not selected; {_near(name, targets)}"
            )
        found[name] = known[name]
    if len({target.name for target in found.values()}) < len(found):
        raise ValueError(f"{label} names a tied parameter twice; give it under one name")
    return found


def checked_masks(
    targets: Iterable[Target], masks: Mapping[str, Tensor], label: str
) -> dict[str, Tensor]:
    """Users' masks as booleans on their weights' devices, under their targets' first names."""
    checked = {}
    for name, target in lookup(targets, masks, label).items():
        mask, weight = as_mask(masks[name], f"the mask of {name}"), target.site.weight
        check_same_shape(f"the mask of {name}", mask, "the parameter", weight)
        checked[target.name] = mask.to(weight.device)
    return checked


def _routers(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The layers that pick experts. A mask there would send tokens to the wrong ones."""
    found: set[nn.Module] = set()
    for module in modules:
        children = dict(module.named_children())
        for name in children.keys() & {"gate", "router"} if "experts" in children else ():
            found.update(children[name].modules())
        if type(module).__name__.endswith("Router"):
            found.update(module.modules())
    return found


def _masked_by_default(site: Site) -> bool:
    module = site.module
    # Third-party normalisation layers share no base class, only the word.
    is_norm = any("norm" in cls.__name__.lower() for cls in type(module).__mro__)
    if isinstance(module, Embedding):
        return False
    if is_norm and not isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return False
    if "bias" in site.attribute and is_bias(site):
        return any(map(_is_matrix, sites_of(module)))
    return _is_matrix(site)


def _is_matrix(site: Site) -> bool:
    # `weight_g` holds the row lengths of the hook-based weight_norm.
    named = "weight" in site.attribute and site.attribute != "weight_g"
    return (named or site.attribute == "kernel" or holds_experts(site.module)) and not is_bias(site)


def _rules(selector: Selector, label: str) -> list[Rule]:
    if selector is None:
        return []
    several = isinstance(selector, Iterable) and not isinstance(selector, str | nn.Module | Tensor)
    rules = list(selector) if several else [selector]  # type: ignore[arg-type]
    for rule in rules:
        if isinstance(rule, nn.Module) or not (isinstance(rule, str) or callable(rule)):
            raise TypeError(
                f"{label} takes name globs, module types or a predicate(name, module), "
                f"got a {type(rule).__name__} object"
            )
    return rules  # type: ignore[return-value]


def _matches(rule: Rule, name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Globs and types match a parameter through any module that contains it."""
    parts = name.split(".")
    enclosing = [".".join(parts[:depth]) for depth in range(len(parts))]
    if isinstance(rule, str):
        return any(path == rule or fnmatchcase(path, rule) for path in [*enclosing[1:], name])
    if isinstance(rule, type):
        return any(isinstance(modules[path], rule) for path in enclosing)
    return bool(rule(name, modules[enclosing[-1]]))


def _near(rule: Rule, targets: list[Target]) -> str:
    names = [name for target in targets for name in target.names]
    if isinstance(rule, str):
        names = difflib.get_close_matches(rule, names, n=5, cutoff=0)
    return f"near names: {', '.join(names[:5])}"
