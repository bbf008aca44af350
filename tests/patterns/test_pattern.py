"""A new pattern is one class."""

import pytest
import torch
from support import assert_equal, batches_of, sorted_mask
from torch import nn

import torchprune_ds as tds
from torchprune_ds.masking.learned import LearnedMask
from torchprune_ds.model.attach import attach
from torchprune_ds.model.targets import Site
from torchprune_ds.patterns.base import Pattern


class Columns(Pattern):
    def score_shape(self, shape):
        return shape[1:]

    def expand(self, units, shape):
        return units.expand(shape)

    def reduce(self, entries):
        return entries.sum(0)


def masked_layer(**options):
    layer = nn.Linear(6, 3)
    mask = LearnedMask(layer.weight, pattern=Columns(), **options)
    attach([Site(layer, "weight")], mask)
    return layer, layer.parametrizations.weight.original, mask


@pytest.mark.parametrize("route", ["eager", "compiled", "torch.func"])
def test_the_mask_and_both_gradients(route):
    layer, weight, mask = masked_layer(train_weights=True)
    mask.scores.data[::2] *= -1
    kept, slope = sorted_mask(mask.scores, mask.competitors), torch.randn(3, 6)

    def read(weight, scores):
        return torch.func.functional_call(mask, {"scores": scores}, weight)

    if route == "torch.func":
        masked, backward = torch.func.vjp(read, weight, mask.scores)
        grads = backward(slope)
    else:
        run = torch.compile(mask, fullgraph=True, backend="aot_eager") if route != "eager" else mask
        masked = run(weight)
        grads = torch.autograd.grad(masked, [weight, mask.scores], slope)
    assert_equal(masked, weight * kept)
    torch.testing.assert_close(grads, (slope * kept, (slope * weight).sum(0) * mask.scores.sign()))


def test_it_trains_and_saves(tmp_path):
    layer, weight, _ = masked_layer(amount=3, start=torch.arange(6).expand(3, 6) >= 3)
    assert layer.weight.any(0).tolist() == [False] * 3 + [True] * 3
    weight.data[:, :3] = torch.eye(3)
    tds.fit(layer, batches_of(), epochs=20)
    assert layer.weight.any(0).tolist() == [True] * 3 + [False] * 3
    tds.save_ticket(layer, tmp_path / "ticket")
    plain = nn.Linear(6, 3)
    plain.weight.data.copy_(weight)
    assert_equal(tds.load_ticket(plain, tmp_path / "ticket").weight, layer.weight)
