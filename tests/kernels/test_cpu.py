"""What is particular to the Numba path: its remembered threshold, threads and cache."""

import os
import shutil

import pytest
import torch
from support import TESTS, assert_equal, run_python, sorted_mask
from torch import nn

import torchprune_ds as tds
from torchprune_ds import kernels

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


def test_a_threaded_gradient(two_threads):
    grad, weight, scores = torch.randn(3, 100_003)
    with torch.no_grad():
        assert_equal(kernels.score_gradient(grad, weight, scores), grad * weight * scores.sign())


def test_torch_keeps_its_threads_and_forked_workers_run():
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    assert run_python(TESTS / "scripts/threads.py", env=environment).strip() == "ok"


def test_a_read_only_install_caches_elsewhere(tmp_path):
    package = tmp_path / "site/torchprune_ds"
    shutil.copytree(tds.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))
    # Unlike a permission, a file in the folder's place stops root too.
    (package / "kernels/__pycache__").touch()
    code = "import torch, torchprune_ds as t; print(t.top_k_mask(torch.arange(3.), 1).tolist())"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path)}
    assert run_python("-c", code, cwd=package.parent, env=environment) == "[False, False, True]\n"
    assert list(tmp_path.rglob("*.nbi"))
