"""Oracles that share no code with the library, and small models and data."""

import contextlib
import copy
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchprune_ds as tds

TESTS = Path(__file__).parent


def sorted_top_k(tensors, k):
    """The definition: join, sort stably, keep the first k."""
    joined = torch.cat([t.detach().cpu().double().reshape(-1) for t in tensors])
    flags = torch.zeros(len(joined), dtype=torch.bool)
    flags[joined.sort(descending=True, stable=True).indices[:k]] = True
    parts = flags.split([t.numel() for t in tensors])
    return [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]


def sorted_mask(S, T):
    return sorted_top_k([S.abs(), T.abs()], S.numel())[0]


def methods_of(model):
    return [m for m in model.modules() if isinstance(m, tds.DoubleScorePruning)]


def masked_by_hand(plain, masks):
    """A copy of a plain model with W ⊙ M written into it."""
    twin = copy.deepcopy(plain)
    with torch.no_grad():
        for name, mask in masks.items():
            twin.get_parameter(name).mul_(mask)
    return twin


def small_mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
    )


class Conv1D(nn.Module):
    """As GPT-2's: it stores (inputs, outputs), so FSDP splits it by its inputs."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return x @ self.weight


class Remembering(nn.Linear):
    """A layer with extra state."""

    def __init__(self, memory):
        super().__init__(6, 3)
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, memory):
        self.memory = memory


def tiny_gpt2(width=8):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_embd": width, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 20}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    return transformers.GPT2LMHeadModel(config).eval()


def pairs_of(model):
    return [(m, "weight") for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def batches_of(shape=(6,), count=4, size=16, seed=0):
    """Three classes that a linear map separates."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, size, *shape, generator=generator)
    return [(x, x.flatten(1)[:, :3].argmax(1)) for x in inputs]


def train(model, optimizer=None, batches=None, epochs=1):
    """A user's own loop."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    for x, y in (batches or batches_of()) * epochs:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _snapshot(model):
    structure = [
        (name, type(m).__name__, m.training, list(m._forward_pre_hooks), sorted(vars(m)))
        for name, m in model.named_modules()
    ]
    flags = [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]
    state = model.state_dict(keep_vars=True).items()
    return (
        structure,
        flags,
        {k: v.detach().clone() for k, v in state if not nn.parameter.is_lazy(v)},
    )


@contextlib.contextmanager
def unchanged(model):
    *before, state = _snapshot(model)
    yield
    *after, state_after = _snapshot(model)
    assert after == before
    torch.testing.assert_close(state_after, state, rtol=0, atol=0, equal_nan=True)


class Interrupt(tds.Hook):
    """Ctrl-C, the `count`-th time that fit comes to `place`."""

    def __init__(self, place, count):
        calls = itertools.count(1)
        setattr(self, place, lambda _: next(calls) == count and signal.raise_signal(signal.SIGINT))


class PretendMps(torch.Tensor):
    """Says that it is on MPS, and has that device's limits until it is sent to the CPU."""

    is_mps = True

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and args[1:2] == (torch.device("cpu"),):
            return args[0].as_subclass(torch.Tensor)
        assert func is not torch.linalg.qr, "QR on MPS"
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, torch.Tensor):
            with torch._C.DisableTorchFunctionSubclass():
                assert result.dtype != torch.float64, "float64 on MPS"
        return result


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
