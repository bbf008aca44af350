"""With torch.nn.utils.prune, unpatched."""

import copy

import pytest
import torch
from support import (
    assert_equal,
    batches_of,
    pairs_of,
    small_cnn,
    small_mlp,
    sorted_mask,
    train,
    unchanged,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchprune_ds as tds
from torchprune_ds import DoubleScorePruning


def joined_mask(model):
    return torch.cat([module.weight_mask.flatten() for module, _ in pairs_of(model)]).bool()


@pytest.mark.parametrize("options", [{}, {"amount": 0.3}, {"amount": 7}])
def test_without_a_search_it_ranks_by_magnitude_and_warns_once(options):
    ours = small_mlp()
    prune.random_unstructured(ours[0], "weight", 4)
    theirs = small_mlp()
    prune.identity(theirs[0], "weight")
    theirs.load_state_dict(ours.state_dict())
    theirs(torch.ones(6))
    with pytest.warns(UserWarning, match="torchprune_ds.global_unstructured.*Search") as caught:
        prune.global_unstructured(pairs_of(ours), DoubleScorePruning, **options)
    assert [warning.filename for warning in caught] == [__file__]
    prune.global_unstructured(pairs_of(theirs), prune.L1Unstructured, **({"amount": 0.5} | options))
    assert_equal(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("form", ["dict", "list", "joined"])
def test_competitors_give_exactly_the_double_score_mask(form):
    model = small_mlp()
    S, T = ({pair: torch.randn_like(pair[0].weight) for pair in pairs_of(model)} for _ in range(2))
    flat_S, flat_T = (torch.cat([t.flatten() for t in scores.values()]) for scores in (S, T))
    given = {"dict": T, "list": list(T.values()), "joined": flat_T}[form]
    prune.global_unstructured(pairs_of(model), DoubleScorePruning, S, competitors=given)
    assert_equal(joined_mask(model), sorted_mask(flat_S, flat_T))

    earlier = joined_mask(model)
    if form == "dict":
        prune.global_unstructured(pairs_of(model), DoubleScorePruning, S, competitors=given)
        assert_equal(joined_mask(model)[earlier], sorted_mask(flat_S[earlier], flat_T[earlier]))
        assert not joined_mask(model)[~earlier].any()
    else:
        with unchanged(model), pytest.raises(ValueError, match="as a dict"):
            prune.global_unstructured(pairs_of(model), DoubleScorePruning, S, competitors=given)


@pytest.mark.parametrize("amount", [None, 0.5])
def test_a_search_learns_inside_the_call(amount):
    model = tds.init_weights(nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 3)), 0)
    batches = batches_of(count=20, size=64)
    search = tds.Search(model, pairs_of(model), batches, epochs=10)
    prune.global_unstructured(pairs_of(model), DoubleScorePruning, amount=amount, search=search)
    assert tds.evaluate(model, batches_of(seed=1, size=64)).accuracy > 0.8
    assert type(model[0]) is nn.Linear and model[0].weight_orig.grad is None
    assert amount is None or int(joined_mask(model).sum()) == 288


def test_a_search_honours_earlier_masks_and_touches_nothing_else():
    model = small_cnn().eval()
    prune.random_unstructured(model[0], "weight", 20)
    before = copy.deepcopy(model.state_dict())
    batches = [{"input": x, "label": y} for x, y in batches_of((2, 5, 5))]
    search = tds.Search(model, pairs_of(model), batches)
    prune.global_unstructured(pairs_of(model), DoubleScorePruning, amount=0.25, search=search)
    assert int(joined_mask(model).sum()) == 120
    assert (model[0].weight_mask <= before.pop("0.weight_mask")).all()
    before["4.weight_orig"] = before.pop("4.weight")
    assert_equal({key: model.state_dict()[key] for key in before}, dict(before))
    assert not model.training


def test_a_search_starts_from_the_importance_scores():
    model = small_mlp()
    importance = {
        pair: torch.rand_like(pair[0].weight) + 9 * (pair[0] is model[2])
        for pair in pairs_of(model)
    }
    search = tds.Search(model, pairs_of(model), batches_of(), lr=1e-9)
    prune.global_unstructured(
        pairs_of(model), DoubleScorePruning, importance, amount=54, search=search
    )
    assert model[2].weight_mask.all() and not model[0].weight_mask.any()


@pytest.mark.parametrize("wrong", [slice(1), slice(None, None, -1)])
def test_a_search_over_other_parameters_is_refused(wrong):
    model = small_mlp()
    search = tds.Search(model, pairs_of(model)[wrong], batches_of())
    with unchanged(model), pytest.raises(ValueError, match="same order"):
        prune.global_unstructured(pairs_of(model), DoubleScorePruning, search=search)


def test_is_pruned_and_remove():
    layer = nn.Linear(6, 3)
    parameters = list(layer.parameters())
    assert prune.is_pruned(tds.double_score(layer))
    expected = layer(torch.ones(6))
    prune.remove(layer, "weight")
    assert prune.is_pruned(layer)
    prune.remove(layer, "bias")
    assert not prune.is_pruned(layer) and type(layer) is nn.Linear
    assert all(
        a is b and a.requires_grad for a, b in zip(layer.parameters(), parameters, strict=True)
    )
    assert_equal(layer(torch.ones(6)), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.global_unstructured(
            [(layer, "weight")], prune.L1Unstructured, amount=2
        ),
    ],
)
def test_stock_pruning_on_a_live_mask_is_refused(call):
    layer = tds.double_score(nn.Linear(6, 3), include="weight")
    expected = layer.weight
    with pytest.raises(RuntimeError, match="to_prune"):
        call(layer)
    assert prune.is_pruned(layer)
    assert_equal(prune.remove(layer, "weight").weight, expected)


def test_to_prune_gives_torchs_format():
    model = small_mlp()
    theirs = copy.deepcopy(model)
    for name, mask in tds.masks(tds.double_score(model)).items():
        prune.custom_from_mask(theirs[int(name[0])], name[2:], mask)
    assert_equal(tds.to_prune(model).state_dict(), theirs.state_dict())
    assert all(p.requires_grad for p in model.parameters())
    kept = int(model[0].weight_mask.sum())
    assert int(prune.l1_unstructured(model[0], "weight", 3).weight_mask.sum()) == kept - 3


def test_to_prune_keeps_attention_fresh():
    attention = tds.to_prune(tds.double_score(nn.MultiheadAttention(4, 2)))
    attention.out_proj.weight_orig.data.zero_()
    attention.out_proj.bias_orig.data.zero_()
    assert not attention(*torch.randn(3, 2, 4))[0].any()


def test_to_prune_refuses_other_parametrizations():
    layer = tds.double_score(parametrizations.weight_norm(nn.Linear(3, 3)))
    with unchanged(layer), pytest.raises(ValueError, match="remove"):
        tds.to_prune(layer)


def test_torchs_masks_become_the_start_and_pruned_weights_can_return():
    model = small_mlp()
    weight = model[0].weight.detach().clone()
    prune.l1_unstructured(model[0], "weight", 0.8)
    mask, expected = model[0].weight_mask.bool(), model(torch.ones(6))
    assert_equal(tds.double_score(model)(torch.ones(6)), expected)
    assert "0.weight_mask" not in model.state_dict()
    learned = tds.masks(train(model, epochs=3))["0.weight"]
    assert (learned & ~mask).any()
    assert_equal(model[0].weight, weight * learned)


def test_a_refused_global_call_prunes_nothing():
    model = small_mlp()
    tds.double_score(model[2])
    with unchanged(model), pytest.raises(RuntimeError, match="to_prune"):
        prune.global_unstructured(pairs_of(model), prune.L1Unstructured, amount=0.5)
    assert not hasattr(model[2], "weight_mask")
