"""Showing that a shrunk model computes what a masked one does, layer by layer."""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..model.axes import axes_of, is_bias
from ..model.replicas import Replica
from ..model.targets import join, plain_modules, sites_of
from ..sharding import Ranks
from ..training.calls import Call, tensors_in
from .cuts import Cuts

# Of an output's norm. Sums over fewer terms round in another way.
TOLERANCE = 1e-3
# Half precision has few bits, and so has CUDA's float32 in convolutions.
LOOSE_TOLERANCE = 3e-2


class _Mismatch(Exception):
    pass


@torch.no_grad()
def first_mismatch(masked: nn.Module, shrunk: nn.Module, cuts: Cuts, example: Call) -> str | None:
    """Where the two differ on `example`, if they do.

    Each layer is compared, since a branch with a small scale would hide its error in the output.
    """
    reference, candidate = Replica(masked).module, Replica(shrunk).module
    device, expected, entered = Ranks(reference).device, defaultdict[str, list[Tensor]](list), [""]
    is_exact = device.type == "cpu" and all(p.itemsize > 2 for p in reference.parameters())
    tolerance = TOLERANCE if is_exact else LOOSE_TOLERANCE

    def remember(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            expected[path].append(output.clone())

    def compare(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        entered.pop()
        if expected[path]:
            theirs = _surviving(expected[path].pop(0), output, _kept_outputs(path, module, cuts))
            if theirs is not None:
                _compare(output, theirs, tolerance, f"the output of {path}")

    for path, module in _once_each(reference).items():
        if path and not all(map(is_bias, sites_of(module))):
            module.register_forward_hook(functools.partial(remember, path))
    for path, module in _once_each(candidate).items():
        module.register_forward_pre_hook(lambda *_, path=path: entered.append(path))
        module.register_forward_hook(functools.partial(compare, path))
    outputs = tensors_in(example.run(reference, device))
    try:
        for ours, theirs in zip(tensors_in(example.run(candidate, device)), outputs, strict=True):
            _compare(ours, theirs, tolerance, "the model's output")
    except _Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:
        problem = str(error).strip().partition("\n")[0]
        return f"{entered[-1] or 'the model'} fails at a smaller size: {problem}"
    return None


def _once_each(model: nn.Module) -> dict[str, nn.Module]:
    paths = {module: path for path, module in reversed(plain_modules(model).items())}
    return {path: module for module, path in paths.items()}


def _kept_outputs(path: str, module: nn.Module, cuts: Cuts) -> Tensor | None:
    site = next(site for site in sites_of(module) if not is_bias(site))
    return cuts.flags.get(join(path, site.attribute), {}).get(axes_of(site).output)


def _surviving(whole: Tensor, smaller: Tensor, flags: Tensor | None) -> Tensor | None:
    """The part of `whole` that `smaller` should equal, unless the layer's weight does not tell."""
    if whole.shape == smaller.shape:
        return whole
    sizes = zip(whole.shape, smaller.shape, strict=False)
    differing = [axis for axis, (before, after) in enumerate(sizes) if before != after]
    if flags is None or len(differing) != 1 or whole.shape[differing[0]] != len(flags):
        return None
    return whole.index_select(differing[0], flags.nonzero()[:, 0].to(whole.device))


def _compare(ours: Tensor, theirs: Tensor, tolerance: float, place: str) -> None:
    if ours.shape != theirs.shape:
        raise _Mismatch(f"{place} has shape {tuple(ours.shape)}, not {tuple(theirs.shape)}")
    size = theirs.float().nan_to_num(0, 0, 0).norm()
    error = torch.where(ours == theirs, 0, ours.float() - theirs.float()).norm()
    if not error <= tolerance * size:
        raise _Mismatch(f"{place} is off by {error / size:.2g} of its size")
