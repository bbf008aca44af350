import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from torchprune_ds.methods.counts import cubic_density, layer_budgets
from torchprune_ds.patterns.amounts import kept_count


@given(st.integers(1, 40), st.floats(0, 1) | st.just(0.5))
def test_amounts_round_as_torch_rounds(size, amount):
    layer = prune.l1_unstructured(nn.Linear(size, 1), "weight", amount)
    assert kept_count(amount, size) == torch.count_nonzero(layer.weight_mask)


@given(st.lists(st.tuples(st.integers(0, 500), st.integers(1, 99)), min_size=1), st.floats(0, 1))
def test_budgets_sum_exactly_and_fit_their_layers(layers, density):
    sizes, shares = (dict(enumerate(column)) for column in zip(*layers, strict=True))
    keep = round(density * sum(sizes.values()))
    counts = layer_budgets(sizes, shares, keep)
    assert sum(counts.values()) == keep
    assert all(0 <= counts[name] <= sizes[name] for name in sizes)


def test_a_full_layer_passes_its_excess_on():
    counts = layer_budgets({"a": 10, "b": 100, "c": 100}, {"a": 2, "b": 1, "c": 3}, 90)
    assert counts == {"a": 10, "b": 20, "c": 60}


def test_the_cubic_schedule():
    densities = [cubic_density(progress, 0.2, 0.1) for progress in (0, 0.1, 0.45, 0.8, 1)]
    assert densities == pytest.approx([1, 1, 0.3, 0.2, 0.2])
