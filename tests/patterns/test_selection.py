import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_equal, sorted_mask, sorted_top_k

import torchprune_ds as tds
from torchprune_ds import testing
from torchprune_ds.masking.straight_through import straight_through


@given(testing.score_pairs(), st.data())
def test_top_k_mask_equals_a_stable_sort(pair, data):
    k = data.draw(st.integers(0, pair[0].numel()))
    assert_equal(tds.top_k_mask(pair[0], k), sorted_top_k(pair[:1], k)[0])


@given(testing.score_pairs())
def test_double_score_mask_equals_a_stable_sort(pair):
    assert_equal(tds.double_score_mask(*pair), sorted_mask(*pair))


@given(testing.score_pairs())
def test_exactly_n_of_2n_are_kept(pair):
    S, T = pair
    both = tds.top_k_mask(torch.stack(pair).abs(), S.numel())
    assert int(both.sum()) == S.numel()
    assert_equal(both[0], tds.double_score_mask(S, T))


def test_the_tie_rule():
    assert tds.top_k_mask(torch.tensor([-0.0, 0.0, 0.0, -1.0]), 2).tolist() == [1, 1, 0, 0]
    assert tds.double_score_mask(torch.ones(3), -torch.ones(3)).all()
    assert tds.double_score_mask(torch.ones(3), torch.tensor([0.0, 1, 2])).tolist() == [1, 1, 0]


def test_mixed_dtypes_are_compared_without_rounding():
    T = torch.tensor([1 + 1e-12], dtype=torch.float64)
    assert not tds.double_score_mask(torch.ones(1), T).any()


def test_the_gradient_has_the_sign_of_the_score_and_zero_counts_as_positive():
    S = torch.tensor([2.0, -2.0, 0.0, -0.0], requires_grad=True)
    W = torch.tensor([3.0, 3.0, 5.0, -7.0], requires_grad=True)
    T = torch.ones(4, requires_grad=True)
    straight_through(W, S, T, 4).backward(torch.tensor([1.0, 2.0, 3.0, 4.0]))
    assert S.grad.tolist() == [3, -6, 15, -28]
    assert W.grad.tolist() == [1, 2, 0, 0]
    assert T.grad is None


def test_the_weight_gradient_can_be_differentiated_again():
    S, T = torch.rand(2, 9)
    W = torch.randn(9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda w: straight_through(w, S, T, 9) ** 3, W)


def test_scores_for_a_mask_are_one_small_step_from_flipping():
    mask = torch.rand(100) < 0.3
    S, T = tds.scores_for_mask(mask, torch.rand(100) + 0.1)
    swapped = S * torch.where(mask, 0.8, 1.25)
    assert (tds.double_score_mask(swapped, T) != mask).sum() > 50


ONES = torch.ones(3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tds.top_k_mask(ONES, 4), ValueError, "between 0 and"),
        (lambda: tds.top_k_mask(ONES, -1), ValueError, "between 0 and"),
        (lambda: tds.top_k_mask(ONES, 0.5), TypeError, "integer"),
        (lambda: tds.top_k_mask(ONES.long(), 1), TypeError, "floating-point"),
        (lambda: tds.top_k_mask([1.0], 1), TypeError, "list"),
        (lambda: tds.top_k_mask(ONES * torch.nan, 1), ValueError, "finite"),
        (lambda: tds.double_score_mask(ONES, ONES[:2]), ValueError, "shape"),
        (lambda: tds.double_score_mask(ONES, ONES * torch.inf), ValueError, "finite"),
        (lambda: tds.scores_for_mask(ONES, torch.tensor([1.0, 0, 1])), ValueError, "zero"),
        (lambda: tds.scores_for_mask(ONES, ONES * torch.nan), ValueError, "finite"),
        (lambda: tds.scores_for_mask(ONES, ONES[:2]), ValueError, "shape"),
        (lambda: tds.scores_for_mask(ONES / 2), ValueError, "zeros and ones"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
