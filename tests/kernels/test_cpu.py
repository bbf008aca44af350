"""What is particular to the Numba path: its remembered threshold, threads and cache."""

import os
import shutil

import pytest
import torch
from support import TESTS, assert_equal, run_python, sorted_mask
from torch import nn

import torchprune_ds as tds
from torchprune_ds import kernels
from torchprune_ds.gradients import keep_bits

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


def test_torch_keeps_its_threads_and_forked_workers_run():
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    assert run_python(TESTS / "scripts/threads.py", env=environment).strip() == "ok"


def test_a_read_only_install_caches_elsewhere(tmp_path):
    package = tmp_path / "site/torchprune_ds"
    shutil.copytree(tds.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    # Unlike a permission, a file in the folder's place stops root too.
    (package / "kernels/loops/__pycache__").touch()
    code = "import torch, torchprune_ds as t; print(t.top_k_mask(torch.arange(3.), 1).tolist())"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    assert run_python("-c", code, cwd=package.parent, env=environment) == "[False, False, True]\n"
    assert list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("shape", [(), (7,), (70_001,), (5, 3), (1, 40), (4, 2, 3, 3), (300, 257)])
@pytest.mark.parametrize("deferred", [False, "any weights", "one magnitude"])
@pytest.mark.parametrize("choice", ["auto", "portable"])
def test_the_update_against_its_formula(shape, deferred, choice, two_threads):
    scores, grad, weight, average = (torch.randn(shape) for _ in range(4))
    weight = weight.sign() * 0.3 if deferred == "one magnitude" else weight
    if len(shape) == 4:
        scores, average = (t.to(memory_format=torch.channels_last) for t in (scores, average))
    rows = shape[0] if shape else 1
    variance, damping = torch.rand(rows), None
    S, G, W, M = (t.double().reshape(rows, -1) for t in (scores, grad, weight, average))
    if deferred and len(shape) > 1:
        basis = torch.linalg.qr(torch.randn(G.shape[1], min(9, G.shape[1]))).Q.T.contiguous()
        damping = kernels.portable.Damping(basis, torch.rand(len(basis)), torch.ones_like(basis))
        U = basis.double()
        image = 1 + U @ G.T @ G
        G = G @ (torch.eye(G.shape[1]) - U.T @ damping.shrink.double().diag() @ U)
    slope = G * (W if deferred else S.sign())
    V = 0.9 * variance + 0.1 * slope.square().mean(1)
    M = 0.7 * M + 0.3 * slope
    S = (S.abs() - 0.2 * (S.abs() - 0.5) - 0.4 * M / V.sqrt()[:, None]).clamp(min=0)

    step = kernels.portable.ScoreStep(
        rate=0.4, momentum=0.7, variance_decay=0.9, pull=0.2, centre=0.5
    )
    with tds.use_kernels(choice):
        kernels.update_scores(
            scores, grad, weight if deferred else None, average, variance, step, damping
        )
    torch.testing.assert_close([scores, average], [t.float().view(shape) for t in (S, M)])
    torch.testing.assert_close(variance, V.float())
    if damping is not None:
        torch.testing.assert_close(damping.image, image.float(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [1, 64, 77, 100_003])
def test_a_packed_mask_and_its_gradient(size, dtype, two_threads):
    mask, weight = torch.rand(size) < 0.5, torch.randn(size, dtype=dtype, requires_grad=True)
    result = keep_bits(weight, kernels.portable.pack_bits(mask))
    result.backward(weight.detach())
    assert_equal([result, weight.grad], [weight * mask] * 2)
