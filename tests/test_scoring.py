"""Whole models: what is chosen, where it starts, and how it is left."""

import copy
import pickle

import pytest
import torch
from support import (
    assert_equal,
    batches_of,
    masked_by_hand,
    methods_of,
    small_cnn,
    small_mlp,
    train,
    unchanged,
)
from torch import nn

import torchprune_ds as tds


def language_model():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(7, 4),
            "body": nn.Sequential(nn.Linear(4, 4), nn.LayerNorm([2, 4])),
            "head": nn.Linear(4, 7, bias=False),
            "probe": nn.Linear(4, 2),
        }
    )
    model["head"].weight = model["embed"].weight
    model.position = nn.Parameter(torch.randn(2, 4))
    return model


BODY, PROBE = ["body.0.weight", "body.0.bias"], ["probe.weight", "probe.bias"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, BODY + PROBE),
        ({"include": "body"}, BODY),
        ({"include": "body.*"}, BODY),
        ({"include": nn.Sequential}, BODY),
        ({"include": ["probe", "position"]}, ["position", *PROBE]),
        ({"include": nn.Embedding}, ["embed.weight"]),
        ({"include": "head.weight"}, ["embed.weight"]),
        ({"include": nn.LayerNorm}, ["body.1.weight", "body.1.bias"]),
        ({"include": lambda name, module: name.endswith("1.bias")}, ["body.1.bias"]),
        ({"exclude": "*.bias"}, ["body.0.weight", "probe.weight"]),
        ({"keep_trainable": "probe"}, BODY),
    ],
)
def test_selectors(options, expected):
    assert list(tds.masks(tds.double_score(language_model(), **options))) == expected


def test_only_scores_and_kept_parameters_train():
    model = tds.double_score(language_model(), keep_trainable=["probe", nn.LayerNorm])
    kept = [*model["body"][1].parameters(), *model["probe"].parameters()]
    trainable = {id(p) for p in model.parameters() if p.requires_grad}
    assert trainable == set(map(id, tds.score_parameters(model) + kept))


def test_removal_restores_everything_but_the_values():
    model = language_model()
    model["probe"].bias.requires_grad_(False)
    plain = copy.deepcopy(model)
    before = [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]
    masks = tds.masks(tds.double_score(model, include=[nn.Linear, nn.Embedding]))
    assert_equal(model["head"].weight, model["embed"].weight)
    tds.remove(model)
    assert [(name, id(p), p.requires_grad) for name, p in model.named_parameters()] == before
    assert model["head"].weight is model["embed"].weight
    assert_equal(model.state_dict(), masked_by_hand(plain, masks).state_dict())
    assert b"torchprune_ds" not in pickle.dumps(model)


def test_baked_state_dict_loads_strictly_and_changes_nothing():
    model = language_model()
    plain = copy.deepcopy(model)
    tds.double_score(model, include=[nn.Linear, nn.Embedding])
    with unchanged(model):
        baked = tds.baked_state_dict(model)
    assert_equal(dict(baked), dict(masked_by_hand(plain, tds.masks(model)).state_dict()))
    plain.load_state_dict(baked)


def test_a_shared_module_has_one_mask():
    layer = nn.Linear(3, 3)
    model = tds.double_score(nn.Sequential(layer, nn.Tanh(), layer))
    assert list(tds.masks(model)) == ["0.weight", "0.bias"]
    assert set(tds.baked_state_dict(model)) == {"0.weight", "0.bias", "2.weight", "2.bias"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_dense_start_leaves_the_outputs_exactly_unchanged(dtype):
    model, x = small_cnn().eval().to(dtype), torch.randn(2, 2, 5, 5, dtype=dtype)
    model[0].bias.data.zero_()
    expected = model(x)
    assert_equal(tds.double_score(model, start="dense")(x), expected)
    for method in methods_of(model):
        assert method.scores.min() > method.competitors.max()


def test_a_dense_start_orders_scores_by_magnitude():
    layer = nn.Linear(50, 20)
    order = layer.weight.abs().flatten().argsort()
    scores = tds.score_parameters(tds.double_score(layer, start="dense"))[0].flatten()[order]
    assert (scores.diff() >= 0).all() and scores[0] < scores[-1]


def test_starting_from_masks():
    start = {"0.weight": torch.rand(9, 6) < 0.1, "2.bias": torch.tensor([0, 1, 0])}
    masks = tds.masks(tds.double_score(small_mlp(), start=start))
    assert_equal([masks[name] for name in start], [mask.bool() for mask in start.values()])
    assert masks["0.bias"].all() and masks["2.weight"].all()
    pruned = sum(int((~mask).sum()) for mask in masks.values())
    assert_equal(tds.masks(tds.double_score(small_mlp(), start=masks, amount=pruned)), masks)


def test_a_seed_fixes_the_scores_and_leaves_the_global_generator_alone():
    models = [small_mlp() for _ in range(3)]
    state = torch.get_rng_state()
    a, b, c = (
        tds.masks(tds.double_score(m, seed=s)) for m, s in zip(models, [1, 1, 2], strict=True)
    )
    assert_equal(a, b)
    assert not torch.equal(a["0.weight"], c["0.weight"])
    assert_equal(torch.get_rng_state(), state)


def test_edge_popup_keeps_each_count_and_rounds_as_torch_does():
    model = train(tds.edge_popup(small_mlp(), 0.5))
    assert [int(mask.sum()) for mask in tds.masks(model).values()] == [27, 5, 13, 1]
    assert all(method.competitors is None for method in methods_of(model))
    model = tds.edge_popup(small_mlp(), {"0.weight": 4, "2.weight": 1 / 3}, exclude="*.bias")
    assert [int(mask.sum()) for mask in tds.masks(model).values()] == [50, 18]


@pytest.mark.parametrize("train_weights", [False, True])
def test_fixed_masks(train_weights):
    model, masks = small_cnn(), {"0.weight": torch.rand(4, 2, 3, 3) < 0.5}
    plain = copy.deepcopy(model)
    tds.apply_masks(model, masks, train_weights=train_weights)
    x = torch.randn(3, 2, 5, 5)
    assert_equal(model(x), masked_by_hand(plain, masks)(x))
    assert {p.requires_grad for p in model.parameters()} == {train_weights}
    if train_weights:
        train(model, batches=batches_of((2, 5, 5)))
        assert_equal(model[0].weight != 0, masks["0.weight"])
        assert not torch.equal(model[0].weight, plain[0].weight * masks["0.weight"])
    assert_equal(tds.masks(tds.double_score(model))["0.weight"], masks["0.weight"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: tds.double_score(m, include="2.wieght"), ValueError, "near names: 2.weight"),
        (lambda m: tds.double_score(m, exclude=["0", "fc"]), ValueError, "exclude='fc'"),
        (lambda m: tds.double_score(m, keep_trainable=nn.Conv2d), ValueError, "matches no"),
        (lambda m: tds.double_score(m, include=m[0]), TypeError, "Linear object"),
        (lambda m: tds.double_score(m, exclude="*"), ValueError, "no parameter is left"),
        (lambda m: tds.double_score(m, amount=-0.1), ValueError, "amount"),
        (lambda m: tds.double_score(m, amount=94), ValueError, "93 entries"),
        (lambda m: tds.double_score(m, amount="0.5"), TypeError, "amount"),
        (lambda m: tds.double_score(m, start="sparse"), ValueError, "start"),
        (lambda m: tds.double_score(m, start={"2.bias": torch.ones(4)}), ValueError, "2.bias"),
        (lambda m: tds.double_score(m, start={"9.bias": torch.ones(3)}), ValueError, "9.bias"),
        (lambda m: tds.double_score(m.state_dict()), TypeError, "nn.Module"),
        (lambda m: tds.edge_popup(m, {"0.weight": 0.5}), ValueError, "no entry for 0.bias"),
        (lambda m: tds.edge_popup(m, 4), ValueError, "in 2.bias"),
        (
            lambda m: tds.apply_masks(m, {"0.bias": torch.ones(9), "2.bias": torch.rand(3)}),
            ValueError,
            "zeros and ones",
        ),
        (tds.score_parameters, ValueError, "double_score"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    model = small_mlp()
    with unchanged(model), pytest.raises(error, match=message):
        call(model)


def test_lazy_and_integer_parameters_are_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2))
    with unchanged(model), pytest.raises(ValueError, match="1.weight is lazy"):
        tds.double_score(model)
    model = small_mlp()
    model[2].weight = nn.Parameter(torch.ones(3, 9, dtype=torch.int8), requires_grad=False)
    with unchanged(model), pytest.raises(TypeError, match="2.weight has dtype torch.int8"):
        tds.double_score(model)


def test_removing_one_owner_of_a_tie_bakes_for_the_other_too():
    model = tds.double_score(language_model(), include="head")
    expected = model["embed"].weight
    tds.remove(model["head"])
    assert model["embed"].weight is model["head"].weight
    assert_equal(model["embed"].weight, expected)
