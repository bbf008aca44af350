"""Which groups of a model can shrink. Each is found in the graph, and then tried."""

import dataclasses
from collections.abc import Collection, Sequence, Set

import torch
from torch import Tensor, nn

from ..model.replicas import Changes, Replica
from ..model.resizing import stored_tensors
from ..patterns.channels import Channels, Group
from ..sharding import Ranks
from ..training.calls import Call
from .configs import config_changes, has_config
from .cuts import Cuts
from .layout import Layout
from .proof import first_mismatch
from .tracing import trace


def survey(model: nn.Module, example: Call, excluded: Set[str] = frozenset()) -> Layout:
    """The groups that hold no `excluded` tensor, and whose modules work at a smaller size."""
    layout = Layout.of(trace(model, example))
    group_of, reasons = layout.group_of, dict[int, str]()
    for name, _, units, _ in layout.slices():
        if name in excluded:
            reasons |= dict.fromkeys(
                set(group_of[units].tolist()) - {-1}, f"{name} is not selected"
            )
    layout = layout.without(reasons)
    # A layer that only training uses, such as an auxiliary head, is not in the graph.
    matrices = (name for name, p in model.named_parameters() if p.dim() > 1)
    must_train = not set(matrices) <= layout.record.stored.keys() and _trains(model, example)

    def failures(places: Sequence[int]) -> dict[int, str]:
        problem = _trial(model, layout, places, example, must_train) if places else None
        if problem is None or len(places) == 1:
            return {places[0]: problem} if problem else {}
        return failures(places[: len(places) // 2]) | failures(places[len(places) // 2 :])

    return layout.without(failures(range(len(layout.groups))))


def _trial(
    model: nn.Module, layout: Layout, places: Collection[int], example: Call, must_train: bool
) -> str | None:
    """Cut some units from the groups at `places`, to widths that differ among them."""
    generator, kept = torch.Generator().manual_seed(0), []
    for place, group in enumerate(layout.groups):
        dropped = min(group.size // 4 + 1 + place % 3, group.size - 1) if place in places else 0
        kept.append(torch.randperm(group.size, generator=generator, device="cpu") >= dropped)
    cuts, tensors = Cuts.of(layout, torch.cat(kept)), stored_tensors(model)
    silenced: dict[Tensor, Tensor] = {}
    for name, axis, _, reads in layout.slices():
        if reads and axis in cuts.flags.get(name, ()):
            weight = silenced.setdefault(tensors[name], tensors[name].detach().clone())
            weight.movedim(axis, 0)[~cuts.flags[name][axis]] = 0
    masked, shrunk = Replica(model, None, Changes([], silenced)).module, Replica(model).module
    cuts.apply(shrunk)
    problem = first_mismatch(masked, shrunk, cuts, example)
    if problem is None and must_train and not _trains(shrunk, example):
        return "a layer that runs only in training needs all of them"
    return problem


@torch.no_grad()
def _trains(model: nn.Module, example: Call) -> bool:
    replica, device = Replica(model).module.train(), Ranks(model).device
    for module in replica.modules():
        # BatchNorm would refuse an example of one.
        module.training = not hasattr(module, "running_mean")
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            example.run(replica, device)
    except Exception:
        return False
    return True


def with_widths(model: nn.Module, layout: Layout, multiple: int, uniform: bool) -> Layout:
    """Say which widths each group may take, and which groups must take the same."""
    groups, families = [], dict[tuple[str, int], int]()
    for place, group in enumerate(layout.groups):
        step = 1 if group.kind == "heads" else multiple
        family = families.setdefault((group.kind, group.size), place) if uniform else place
        widths = (*range(step, group.size, step), group.size)
        groups.append(dataclasses.replace(group, widths=widths, family=family))
    layout = dataclasses.replace(layout, groups=groups)
    reasons = {}
    if uniform and has_config(model):
        allowed = {family: _configurable(model, layout, family) for family in families.values()}
        groups[:] = [dataclasses.replace(group, widths=allowed[group.family]) for group in groups]
        reasons = {
            place: "the configuration has no setting for them"
            for place, group in enumerate(groups)
            if len(group.widths) == 1
        }
    return layout.without(reasons)


def _configurable(model: nn.Module, layout: Layout, family: int) -> tuple[int, ...]:
    def can_build(width: int) -> bool:
        def kept(group: Group) -> Tensor:
            limit = width if group.family == family else group.size
            return torch.arange(group.size, device="cpu") < limit

        return config_changes(model, layout, torch.cat(list(map(kept, layout.groups)))) is not None

    *widths, size = (group := layout.groups[family]).widths
    # A count of heads may have to divide some other size.
    if group.kind == "heads":
        return *filter(can_build, widths), size
    return group.widths if widths and can_build(widths[-1]) else (size,)


def channels_of(model: nn.Module, layout: Layout, selected: Set[str]) -> Channels:
    """An amount is a share of the `selected` tensors, and of any others that can be cut."""
    stored, parameters = layout.record.stored, dict(model.named_parameters())
    counted = selected | {part.name for part in layout.slices()}
    sizes = {
        name: (parameter.numel(), stored[name].axes if name in stored else ())
        for name, parameter in parameters.items()
    }
    work = layout.record.work
    return Channels(
        layout.groups,
        layout.whole,
        costs={
            "parameters": layout.cost(sizes.values()),
            "flops": layout.cost((count, axes) for count, axes, _ in work),
        },
        counted={
            "parameters": sum(size for name, (size, _) in sizes.items() if name in counted),
            "flops": sum(count for count, _, name in work if name is None or name in counted),
        },
    )
