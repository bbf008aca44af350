"""The claims that docs/theory.md proves."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, sorted_mask, sorted_top_k
from torch import nn

import torchprune_ds as tds
from torchprune_ds import testing

DTYPES = st.sampled_from(testing.FLOAT_DTYPES)


def live(weight, S, T=None, **options):
    module = nn.Module()
    module.weight = nn.Parameter(weight.clone())
    method = tds.DoubleScorePruning.apply(module, "weight", **options)
    method.scores.data.copy_(S)
    if T is not None:
        method.competitors.data.copy_(T)
    return module, method


@given(testing.shapes().flatmap(testing.masks), DTYPES)
def test_expressivity(mask, dtype):
    S, T = tds.scores_for_mask(mask)
    assert_equal(sorted_mask(S, T), mask)
    assert_equal(tds.double_score_mask(S, T), mask)
    weight = torch.randn(mask.shape).to(dtype)
    assert_equal(live(weight, S, T)[0].weight, weight * mask)


@given(st.data(), testing.shapes(), DTYPES)
def test_expressivity_with_fixed_competitors(data, shape, dtype):
    mask = data.draw(testing.masks(shape))
    T = data.draw(testing.scores(shape, dtype, allow_zero=False))
    S, same = tds.scores_for_mask(mask, T)
    assert same is T and S.dtype == dtype
    assert_equal(sorted_mask(S, T), mask)
    assert_equal(tds.double_score_mask(S, T), mask)


@given(st.data(), testing.shapes())
def test_a_module_starts_at_any_mask_with_fixed_competitors(data, shape):
    mask, T = data.draw(testing.masks(shape)), data.draw(testing.scores(shape, allow_zero=False))
    module = nn.Module()
    module.weight = weight = nn.Parameter(torch.randn(shape))
    method = tds.DoubleScorePruning.apply(module, "weight", start=mask, competitors=T)
    assert_equal(method.competitors, T)
    assert_equal(module.weight, weight * mask)


@pytest.mark.parametrize("size", range(13))
def test_every_mask_of_up_to_twelve_entries(size):
    tied = torch.randint(1, 4, (size,)) * (-1.0) ** torch.arange(size)
    for flags in itertools.product([False, True], repeat=size):
        mask = torch.tensor(flags, dtype=torch.bool)
        S, T = tds.scores_for_mask(mask, tied)
        assert torch.equal(sorted_mask(S, T), mask)
        assert torch.equal(tds.double_score_mask(S, T), mask)


def test_a_zero_competitor_makes_the_empty_mask_unreachable():
    T = torch.tensor([1.0, 0.0])
    for S in itertools.product([0.0, 0.5, 1.0, 2.0], repeat=2):
        assert tds.double_score_mask(torch.tensor(S), T).any()


@given(st.data(), testing.shapes(), DTYPES)
def test_zero_augmentation(data, shape, dtype):
    scores = data.draw(testing.scores((2, *shape)))
    weight, upstream = torch.randn(2, *shape).to(dtype)
    augmented = torch.stack([weight, torch.zeros_like(weight)])
    ours, method = live(weight, *scores)
    popup, popup_method = live(augmented, scores, amount=0.5)
    ours.weight.backward(upstream)
    popup.weight.sum(0).backward(upstream)

    mask = sorted_top_k([scores.abs()], weight.numel())[0]
    gradient = upstream.float() * augmented.float() * ((scores >= 0) * 2 - 1)
    assert_equal((popup_method.mask, popup_method.scores.grad), (mask, gradient))
    assert_equal((method.mask, method.scores.grad), (mask[0], gradient[0]))
    assert not gradient[1].any() and method.competitors.grad is None


@given(st.data(), testing.shapes(), DTYPES)
def test_sparse_layers(data, shape, dtype):
    size = math.prod(shape)
    zeros = data.draw(st.integers(math.ceil(size / 2), size))
    weight = (torch.rand(size) + 1) * (torch.randperm(size) >= zeros)
    weight, mask = weight.view(shape).to(dtype), data.draw(testing.masks(shape))
    # Wanted entries first, then the zeros as filling, then the unwanted.
    scores = torch.where(weight == 0, 1.0, 2.0 * mask)
    assert_equal(live(weight, scores, amount=0.5)[0].weight, weight * mask)
    assert_equal(weight * tds.top_k_mask(scores, size // 2), weight * mask)


@given(st.lists(st.integers(1, 3), min_size=2, max_size=3).filter(lambda w: math.prod(w) < 13))
def test_search_space(widths):
    sizes = [a * b for a, b in itertools.pairwise(widths)]
    seen = set()
    for amounts in itertools.product(*(range(size + 1) for size in sizes)):
        model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(widths)))
        tds.edge_popup(model, {f"{i}.weight": amount for i, amount in enumerate(amounts)})
        seen.add(tuple(int(mask.sum()) for mask in tds.masks(model).values()))
    assert len(seen) == math.prod(size + 1 for size in sizes)


def test_search_space_of_the_example():
    counts = [
        {int(tds.top_k_mask(scores, k).sum()) for k in range(scores.numel() + 1)}
        for scores in (torch.rand(10, 20), torch.rand(20, 30), torch.rand(30, 5))
    ]
    assert math.prod(map(len, counts)) == 18_240_951
