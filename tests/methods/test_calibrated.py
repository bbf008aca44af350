"""Wanda and SparseGPT against their papers' definitions, in float64 and with no shortcuts."""

import copy

import pytest
import torch
from support import assert_equal, unchanged
from torch import nn

import torchprune_ds as tds


def problem(width=12):
    model = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 4))
    return model, torch.randn(4, 100, width) @ torch.randn(width, width) * torch.rand(
        width
    ) / width**0.5


def largest(values, count):
    return torch.zeros_like(values, dtype=torch.bool).scatter(-1, values.topk(count).indices, True)


def wanda(weight, x, pattern):
    worth = weight.abs() * x.norm(dim=0)
    mask = largest(worth.view(-1, 4), 2) if pattern else largest(worth, worth.shape[1] // 2)
    return weight * mask.view_as(weight)


def optimal_brain_surgeon(weight, x, pattern):
    """Each column is removed with a new inverse of the Hessian of those that remain."""
    weight, hessian, width = weight.clone(), x.T @ x, weight.shape[1]
    hessian += 0.01 * hessian.diag().mean() * torch.eye(width)
    inverses = [hessian[j:, j:].inverse()[0] for j in range(width)]
    pivots, span = torch.stack([row[0] for row in inverses]), 4 if pattern else 128
    for j in range(width):
        if j % span == 0:
            worth = (weight.square() / pivots)[:, j : j + span]
            mask = (
                largest(worth, 2)
                if pattern
                else largest(worth.flatten(), worth.numel() // 2).view_as(worth)
            )
        weight[:, j:] -= torch.outer(weight[:, j] * ~mask[:, j % span] / pivots[j], inverses[j])
        weight[:, j] *= mask[:, j % span]
    return weight


@pytest.mark.parametrize("width", [12, 136])
@pytest.mark.parametrize("pattern", [None, "2:4"])
@pytest.mark.parametrize(
    "name, definition", [("wanda", wanda), ("sparsegpt", optimal_brain_surgeon)]
)
def test_each_layer_is_pruned_on_the_outputs_of_the_pruned_one_before(
    name, definition, pattern, width
):
    model, batches = problem(width)
    expected, x = (
        copy.deepcopy(model).double().requires_grad_(False),
        batches.flatten(0, 1).double(),
    )
    for layer in expected:
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(definition(layer.weight, x, pattern))
        x = layer(x)
    with unchanged(model):
        masks = getattr(tds.methods, name)(model, batches, pattern=pattern)
    assert_equal(dict(masks), {key: expected.get_parameter(key) != 0 for key in masks})
    pruned = masks.trained if name == "sparsegpt" else tds.apply_masks(model, masks)
    torch.testing.assert_close(pruned(batches.flatten(0, 1)), x.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("method", [tds.methods.wanda, tds.methods.sparsegpt])
def test_counts_are_exact_in_convolutions_too(method):
    model = nn.Sequential(nn.Conv2d(8, 6, 3, groups=2), nn.Flatten(), nn.Linear(24, 5))
    batches = torch.randn(3, 8, 8, 4, 4)
    assert sum(int(mask.sum()) for mask in method(model, batches, None, 101).values()) == 235
    for mask in method(model, batches, pattern="1:4").values():
        assert (mask.unflatten(1, (-1, 4)).sum(2) == 1).all()
    with pytest.raises(ValueError, match="no blocks"):
        method(model, batches, pattern=(2, 2))
