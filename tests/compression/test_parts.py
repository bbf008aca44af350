"""The Gram matrices, the layerwise start and the divergence, each against its definition."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Conv1D
from torch import nn
from torch.nn import functional

from torchprune_ds.compression import divergence as divergences
from torchprune_ds.compression import whitening
from torchprune_ds.compression.divergence import divergence, kind_of_outputs
from torchprune_ds.compression.inputs import gram_matrices
from torchprune_ds.compression.layer import Layer
from torchprune_ds.compression.layerwise import solve
from torchprune_ds.model.selectors import choose
from torchprune_ds.sharding import Ranks
from torchprune_ds.training.calls import call_for


def layers_of(model, *batches, pattern=None):
    targets, calls = choose(model, with_biases=False)[0], [call_for(model, b) for b in batches]
    grams = gram_matrices(model, targets, calls, Ranks(model))
    return [Layer(target, gram, pattern) for target, gram in zip(targets, grams, strict=True)]


def energy(layer):
    """The sum of the squared outputs, by way of the Gram matrix."""
    weight = layer.matrices(layer.weight)
    return (weight @ layer.gram * weight).sum()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(st.data())
def test_a_convolutions_gram_matrix_gives_the_energy_of_its_outputs(data):
    dims, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2, 4]))
    sizes = st.tuples(*[st.integers(1, 3)] * dims)
    padding = data.draw(st.sampled_from(["same", "valid", 0, 2]) | sizes)
    layer = getattr(nn, f"Conv{dims}d")(
        4,
        8,
        data.draw(sizes),
        1 if padding == "same" else data.draw(sizes),
        padding,
        data.draw(sizes),
        groups,
        bias=False,
        padding_mode=data.draw(st.sampled_from(["zeros", "reflect"])),
    )
    x = torch.randn(*data.draw(st.sampled_from([(), (2,)])), 4, *[7] * dims)
    torch.testing.assert_close(
        energy(*layers_of(layer, x)), layer(x).square().sum(), rtol=1e-4, atol=0
    )


class Transposing(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


@pytest.mark.parametrize("kind", [lambda *s: nn.Linear(*s, bias=False), Conv1D, Transposing])
def test_so_does_a_square_matrixs_however_it_is_stored(kind):
    layer, x = kind(5, 5), torch.randn(2, 3, 7, 5)
    torch.testing.assert_close(energy(*layers_of(layer, *x)), layer(x).square().sum())


def test_attention_shows_both_projections_their_real_positions():
    class Attending(nn.MultiheadAttention):
        def forward(self, x, key_padding_mask):
            return super().forward(x, x, x, key_padding_mask)[0]

    layer, x = Attending(6, 2, bias=False, batch_first=True).eval(), torch.randn(3, 5, 6)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [3]])
    first, last = layers_of(layer, (x, padding))
    torch.testing.assert_close(first.gram[0], x[~padding].T @ x[~padding])
    torch.testing.assert_close(energy(last), layer(x, padding)[~padding].square().sum())


def test_a_very_wide_layer_gets_only_a_diagonal():
    x = torch.randn(3, 5000)
    (layer,) = layers_of(nn.Linear(5000, 2), x)
    torch.testing.assert_close(layer.gram[0], x.square().sum(0))
    assert int((solve(layer, 100, refit=True).leads > 0).sum()) == 100


def problem(pattern):
    x = torch.randn(500, 8) @ (torch.randn(8, 8) + torch.randn(8)) * torch.rand(8).add(0.2)
    model = nn.Linear(8, 64, bias=False).requires_grad_(False)
    return x, model.weight, *layers_of(model, x, pattern=pattern)


def test_a_frozen_start_is_near_the_best_of_all_masks():
    x, weight, layer = problem("2:4")
    halves = [c for c in itertools.product([0.0, 1.0], repeat=4) if sum(c) == 2]
    every = torch.tensor([a + b for a in halves for b in halves])

    def errors(masks):
        return ((weight * (1 - masks)) @ x.T).square().sum(-1)

    def best_two(values):
        groups = values.view(-1, 4)
        return torch.zeros_like(groups).scatter(1, groups.topk(2).indices, 1).view(64, 8)

    best, ours = (
        errors(every[:, None]).amin(0).sum(),
        errors(best_two(solve(layer, 256, False).leads)).sum(),
    )
    wanda = errors(best_two(weight.abs() * x.norm(dim=0))).sum()
    assert ours - best < 0.3 * (wanda - best)


@pytest.mark.parametrize("pattern", [None, (2, 2)])
def test_a_refit_is_the_ridge_regression_under_its_mask(pattern):
    x, weight, layer = problem(pattern)
    leads, refitted = solve(layer, 256 // layer.pattern.unit_size, refit=True)
    # The damping, as further rows of data.
    x = torch.cat([x, torch.diag(0.02**0.5 * x.norm(dim=0))])
    least = 0
    for row, mask in zip(weight, leads > 0, strict=True):
        fitted = x[:, mask] @ (torch.linalg.pinv(x[:, mask]) @ (x @ row))
        least += (fitted - x @ row).square().sum()
    assert int((leads > 0).sum()) == 256
    assert ((refitted * (leads > 0) - weight) @ x.T).square().sum() < 1.1 * least


@pytest.mark.parametrize("kind", [lambda *s: nn.Linear(*s, bias=False), Conv1D])
def test_a_whitened_gradient_points_at_the_error_itself(kind, monkeypatch):
    monkeypatch.setattr(whitening, "DAMPING", 0)
    model, x = kind(4, 3), torch.randn(50, 4) @ (torch.eye(4) + 1) * torch.tensor([1, 2, 3, 4])
    (layer,) = layers_of(model, x)
    model(x).square().sum().div(2).backward()
    # Each input keeps its own scale.
    expected = layer.as_stored(layer.weight * x.square().sum(0))
    torch.testing.assert_close(
        whitening.Whitener(layer)(model.weight.grad), expected, rtol=1e-3, atol=1e-2
    )


def test_kl_and_its_gradient_are_torchs_also_in_pieces_and_with_forbidden_classes(monkeypatch):
    monkeypatch.setattr(divergences, "PIECE", 20)
    ours, dense = torch.randn(2, 5, 7, requires_grad=True), torch.randn(2, 5, 7)
    real = torch.arange(5) < torch.tensor([[5], [2]])
    call = call_for(nn.Identity(), {"input": dense, "attention_mask": real})
    forbidden = torch.full((2, 5, 1), -torch.inf)
    outputs = ({"loss": t.sum(), "logits": torch.cat([t, forbidden], 2)} for t in (ours, dense))
    actual = divergence(*outputs, call, "logits")
    expected = functional.kl_div(
        ours[real].log_softmax(1), dense[real].softmax(1), reduction="batchmean"
    )
    torch.testing.assert_close(*([v, torch.autograd.grad(3 * v, ours)] for v in (actual, expected)))


def test_outputs_are_logits_only_if_something_says_so():
    model, x = nn.Linear(4, 3), torch.randn(50, 4)
    y = model(x).detach()
    cases = [(x, y), ((x, y), y), ((x, y.argmin(1)), y), (x, {"last_hidden_state": y})]
    cases += [((x, y.argmax(1)), y), (x, {"logits": y})]
    kinds = [kind_of_outputs(model, call_for(model, batch), output) for batch, output in cases]
    assert kinds == ["features"] * 4 + ["logits"] * 2
