"""Hypothesis strategies, and a check that a module of your own works under masks.

This needs the ``testing`` extra.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import Tensor, nn

from .deploy.shrinking import shrink
from .interop.prune import DoubleScorePruning
from .model import export, removal
from .model.targets import Site, targets_of
from .scoring import double_score
from .training.calls import tensors_in

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# Up to this size entries are drawn one by one, so that a failing example shrinks well.
SHRINKABLE_SIZE = 32


def shapes(max_dims: int = 4, max_side: int = 5) -> st.SearchStrategy[tuple[int, ...]]:
    """From 0-d tensors to convolution kernels, empty ones included."""
    sides = st.sampled_from([*range(1, max_side + 1)] * 3 + [0])
    return st.lists(sides, max_size=max_dims).map(tuple)


def _generators() -> st.SearchStrategy[torch.Generator]:
    return st.integers(0, 2**32).map(lambda seed: torch.Generator().manual_seed(seed))


@st.composite
def masks(draw: st.DrawFn, shape: tuple[int, ...]) -> Tensor:
    """Boolean tensors of any density, 0 and 1 included."""
    size = math.prod(shape)
    if size <= SHRINKABLE_SIZE:
        flags = draw(st.lists(st.booleans(), min_size=size, max_size=size))
        return torch.tensor(flags, dtype=torch.bool, device="cpu").view(shape)
    return torch.rand(shape, generator=draw(_generators()), device="cpu") < draw(st.floats(0, 1))


@st.composite
def scores(
    draw: st.DrawFn,
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    *,
    allow_zero: bool = True,
) -> Tensor:
    """Finite tensors: smooth, heavy-tailed, or full of ties, signed zeros and extremes."""
    generator, limits = draw(_generators()), torch.finfo(dtype)
    values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    kind = draw(st.sampled_from(["tied", "smooth", "heavy"]))
    if kind == "tied":
        special = [0.0, -0.0, 1.0, -1.0, 0.5, limits.max, -limits.max, limits.tiny * limits.eps]
        pool = draw(st.lists(st.sampled_from(special) | st.floats(-4, 4), min_size=1, max_size=4))
        picks = torch.randint(len(pool), shape, generator=generator, device="cpu")
        values = values.new_tensor(pool)[picks]
    elif kind == "heavy":
        values = values**15
    values = values.clamp(-limits.max, limits.max).to(dtype)
    return values if allow_zero else values.masked_fill(values == 0, 1)


@st.composite
def score_pairs(draw: st.DrawFn) -> tuple[Tensor, Tensor]:
    """``(S, T)`` of one shape and dtype, often with ties between the two."""
    shape, dtype = draw(shapes()), draw(st.sampled_from(FLOAT_DTYPES))
    first, second = draw(scores((2, *shape), dtype)).unbind()
    return first, second


def check_module(
    module: nn.Module,
    *inputs: Any,
    kwargs: dict[str, Any] | None = None,
    max_examples: int = 10,
    **options: Any,
) -> None:
    """Raise ``AssertionError`` unless double scoring works on `module`, which is left unchanged.

    It checks that generated masks are reachable and give the output of a plain copy that holds
    W ⊙ M, that gradients reach every score and no weight, that a step leaves the weights alone,
    and that removal keeps the output. A layer that bypasses or caches its weight fails.

    Args:
        module: a plain module. It runs in eval mode.
        inputs: its positional arguments.
        kwargs: its keyword arguments.
        max_examples: how many sets of masks to try.
        options: ``include`` and ``exclude`` for :func:`double_score`. With ``pattern="channels"``
            the check is another: that gradients reach the scores, and that :func:`shrink` keeps
            the output under generated masks. The inputs must then be all positional or all named.

    Example:
        >>> check_module(nn.Conv1d(2, 3, 3), torch.randn(1, 2, 8))
    """

    def run(model: nn.Module) -> list[Tensor]:
        outputs = tensors_in(model(*inputs, **(kwargs or {})))
        return [output for output in outputs if output.is_floating_point()]

    if options.get("pattern") == "channels":
        # A batch ends with its target.
        _check_shrinking(module, run, kwargs or (*inputs, None), max_examples, options)
        return
    masked = double_score(copy.deepcopy(module).eval(), start="dense", seed=0, **options)
    sites = {target.name: target.site for target in targets_of(masked) if target.site.masking}
    weights = {name: site.weight.detach().clone() for name, site in sites.items()}

    @settings(
        max_examples=max_examples,
        deadline=None,
        derandomize=True,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.fixed_dictionaries({name: masks(tuple(w.shape)) for name, w in weights.items()}))
    def check_masks(wanted: dict[str, Tensor]) -> None:
        plain = copy.deepcopy(module).eval()
        for target in targets_of(plain):
            if target.name in wanted:
                mask = wanted[target.name].to(weights[target.name].device)
                _method(sites[target.name].masking).restart(weights[target.name], mask)
                _overwrite(target.site, weights[target.name] * mask)
        for name, mask in export.masks(masked).items():
            assert torch.equal(mask.cpu(), wanted[name]), f"a mask of {name} is not reachable"
        with torch.no_grad():
            _assert_same(run(masked), run(plain), "the layer bypasses its weight or caches it")

    _check_gradients(run(masked), sites)
    torch.optim.SGD(masked.parameters(), lr=1e-3, weight_decay=0.1).step()
    for name, site in sites.items():
        assert torch.equal(site.weight, weights[name]), f"{name} changed, but should be frozen"
    check_masks()
    with torch.no_grad():
        _assert_same(run(masked), run(removal.remove(masked)), "removal changes the output")


def _check_shrinking(
    module: nn.Module,
    run: Callable[[nn.Module], list[Tensor]],
    example: Any,
    count: int,
    options: dict[str, Any],
) -> None:
    masked = double_score(copy.deepcopy(module).eval(), example=example, seed=0, **options)
    (scores,), generator = export.score_parameters(masked), torch.Generator().manual_seed(0)
    torch.stack([output.square().sum() for output in run(masked)]).sum().backward()
    assert scores.grad is not None and scores.grad.any(), "no gradient reaches the scores"
    with torch.no_grad():
        for _ in range(count):
            scores.copy_(scores[torch.randperm(len(scores), generator=generator, device="cpu")])
            try:
                small = shrink(masked)
            except RuntimeError as error:
                raise AssertionError(str(error)) from error
            torch.testing.assert_close(run(small), run(masked), rtol=1e-3, atol=1e-4)


def _method(masking: nn.Module | None) -> DoubleScorePruning:
    assert isinstance(masking, DoubleScorePruning)
    return masking


def _overwrite(site: Site, value: Tensor) -> None:
    if site.chain:
        constant = nn.Identity()
        constant.register_forward_hook(lambda *_: value)
        site.parametrizations.append(constant)
    else:
        site.weight.detach().copy_(value)


def _check_gradients(outputs: list[Tensor], sites: dict[str, Site]) -> None:
    generator = torch.Generator().manual_seed(0)
    # A plain sum can be constant, after a softmax or a normalisation.
    noise = [torch.randn(o.shape, generator=generator, device="cpu").to(o) for o in outputs]
    terms = [(output * factor).sum() for output, factor in zip(outputs, noise, strict=True)]
    if any(term.requires_grad for term in terms):
        torch.stack(terms).sum().backward()
    for name, site in sites.items():
        gradient = _method(site.masking).scores.grad
        assert gradient is not None, (
            f"no gradient reaches the scores of {name}: the layer bypasses the tensor, caches it "
            "or does not use it; read it as an attribute in forward, or exclude it"
        )
        assert gradient.isfinite().all(), f"the gradient of the scores of {name} is not finite"
        assert all(t.grad is None for t in site.originals.values()), f"{name} gets a gradient"


def _assert_same(actual: list[Tensor], expected: list[Tensor], problem: str) -> None:
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"{problem}\n{m}")
