"""What is particular to the Numba path: its remembered threshold, threads and cache."""

import os
import shutil

import pytest
import torch
from support import TESTS, assert_equal, run_python, sorted_mask
from torch import nn

import torchprune_ds as tds
from torchprune_ds import kernels
from torchprune_ds.kernels.contract import Damping, ScoreStep
from torchprune_ds.masking.base import FixedMask

EDITS = [
    lambda S, T: S.add_(1e-5 * torch.randn_like(S)),
    lambda S, T: S.add_(1e-5 * torch.randn_like(S)),
    lambda S, T: S.add_(1e-2 * torch.randn_like(S)),
    lambda S, T: T.uniform_(0, 0.1),
    lambda S, T: S.mul_(1000),
    lambda S, T: None,
    lambda S, T: S.mul_(1e-6),
    lambda S, T: (S.fill_(0.5), T.fill_(-0.5)),
    lambda S, T: S[::2].zero_(),
    lambda S, T: (S.cauchy_(), T.cauchy_()),
    lambda S, T: (S.round_(), T.round_()),
    lambda S, T: S.view(-1).copy_(torch.arange(S.numel())),
]


@pytest.mark.parametrize("shape", [(7, 9), (40, 70), (301, 257)])
def test_no_jump_or_hidden_edit_leaves_a_stale_mask(shape, two_threads):
    layer = nn.Linear(*shape)
    weight = layer.weight.detach().clone()
    method = tds.DoubleScorePruning.apply(layer, "weight")
    assert kernels.implementation(method.scores).__name__.endswith("cpu")
    for edit in EDITS:
        edit(method.scores.data, method.competitors.data)
        assert_equal(layer.weight, weight * sorted_mask(method.scores, method.competitors))


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_torch_keeps_its_threads_and_forked_workers_run(layer):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    environment["NUMBA_THREADING_LAYER"] = layer
    assert run_python(TESTS / "scripts/threads.py", env=environment).strip() == "ok"


TOP_ONE = "import torch, torchprune_ds as t; print(t.top_k_mask(torch.arange(3.), 1).tolist())"


@pytest.mark.parametrize("home", ["writable", "read-only", "no compiler"])
def test_nothing_is_cached_in_the_package(tmp_path, home):
    package, cache = tmp_path / "site/torchprune_ds", tmp_path / "cache"
    shutil.copytree(tds.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    environment = {
        k: v for k, v in os.environ.items() if k not in ("NUMBA_CACHE_DIR", "TORCH_HOME")
    }
    environment |= {
        "XDG_CACHE_HOME": str(cache),
        "NUMBA_DISABLE_JIT": str(int(home == "no compiler")),
    }
    if home == "read-only":
        # Unlike a permission, a file in a folder's place stops root too.
        cache.touch()
        (package / "kernels/loops/__pycache__").touch()
    assert (
        run_python("-c", TOP_ONE, cwd=package.parent, env=environment) == "[False, False, True]\n"
    )
    assert not list(package.rglob("*.nb?"))
    assert bool(list(tmp_path.rglob("*.nbi"))) == (home == "writable")


def as_stored(tensor, layout):
    """The same values, laid out as a layer of that kind stores them."""
    if layout == "channels last" and tensor.dim() == 4:
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor.mT.contiguous().mT if layout == "transposed" and tensor.dim() > 1 else tensor


@pytest.mark.parametrize(
    ("shape", "depth"),
    [
        *(((), 0), ((7,), 1), ((70_001,), 1), ((5, 3), 1), ((1, 40), 1), ((4, 2, 3, 3), 1)),
        *(((300, 257), 1), ((3, 110, 101), 2), ((2, 3, 4, 5), 2)),
    ],
)
@pytest.mark.parametrize("layout", ["contiguous", "channels last", "transposed"])
@pytest.mark.parametrize("damped", [False, True])
@pytest.mark.parametrize("choice", ["auto", "portable"])
def test_the_update_against_its_formula(shape, depth, layout, damped, choice, two_threads):
    scores, outer, weight, average = (as_stored(torch.randn(shape), layout) for _ in range(4))
    weight = (weight + weight.sign() / 4) * (torch.rand(shape) > 0.1)
    grad = outer * weight * scores.sign()
    variance, damping = torch.rand(shape[:depth]), None
    rows = variance.numel()
    S, G, W, M = (t.double().reshape(rows, -1) for t in (scores, outer, weight, average))
    if damped and len(shape) > depth:
        basis = torch.linalg.qr(torch.randn(G.shape[1], min(9, G.shape[1]))).Q.T.contiguous()
        damping = Damping(weight, 1e-3, basis, torch.rand(len(basis)), torch.ones_like(basis))
        # A weight of zero hides its gradient.
        U, G = basis.double(), G * (W != 0)
        products = 1 + U @ G.T @ G
        G = G @ (torch.eye(G.shape[1]) - U.T @ damping.shrink.double().diag() @ U)
    slope = G * W
    V = 0.9 * variance.flatten() + 0.1 * slope.square().mean(1)
    M = 0.7 * M + 0.3 * slope
    S = (S.abs() - 0.2 * (S.abs() - 0.5) - 0.4 * M / V.sqrt()[:, None]).clamp(min=0)

    step = ScoreStep(rate=0.4, momentum=0.7, variance_decay=0.9, pull=0.2, centre=0.5)
    with tds.use_kernels(choice):
        kernels.implementation(scores).update_scores(scores, grad, average, variance, step, damping)
    torch.testing.assert_close([scores, average], [t.float().view(shape) for t in (S, M)])
    torch.testing.assert_close(variance.flatten(), V.float())
    if damping is not None:
        torch.testing.assert_close(damping.products, products.float(), rtol=1e-4, atol=1e-3)


def test_a_loop_is_never_given_less_memory_than_it_reads():
    values, bits = torch.ones(100), torch.zeros(32, dtype=torch.uint8)
    for call in (
        lambda: kernels.apply(values, bits[:12], False),
        lambda: kernels.select(values, values[:99], 5, False, False),
        lambda: kernels.score_gradient(values, values[:99], bits, False),
        lambda: kernels.score_gradient(values, values, bits[:31], False),
    ):
        with pytest.raises(RuntimeError, match="one size"):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [1, 64, 77, 100_003])
def test_a_packed_mask_and_its_gradient(size, dtype, two_threads):
    mask, weight = torch.rand(size) < 0.5, torch.randn(size, dtype=dtype, requires_grad=True)
    result = FixedMask.of(mask, train_weights=True)(weight)
    result.backward(weight.detach())
    assert_equal([result, weight.grad], [weight * mask] * 2)
