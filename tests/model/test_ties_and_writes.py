"""Weights that something else holds or writes to."""

import copy
import io
import operator
import pickle

import pytest
import torch
from support import assert_equal, pairs_of, small_mlp, train, unchanged
from torch import nn
from torch.nn.utils import parametrize, prune

import torchprune_ds as tds

TOKENS = torch.arange(7)


def tied_model():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7, bias=False))
    model[2].weight = model[0].weight
    return model


def by_hand(pair):
    parametrize.register_parametrization(*pair, tds.DoubleScorePruning(getattr(*pair)))


MASKERS = {
    "global": lambda model: tds.global_unstructured(pairs_of(model), amount=0.5),
    "apply": lambda model: [tds.DoubleScorePruning.apply(*pair) for pair in pairs_of(model)],
    "two masks": lambda model: [
        tds.global_unstructured(pairs, start="random")
        for pairs in (pairs_of(model), [(model[0], "weight")])
    ],
}
REMOVERS = {
    "remove": tds.remove,
    "layer by layer": lambda model: [tds.remove(layer) for layer in reversed(model)],
    "prune.remove": lambda model: [prune.remove(*pair) for pair in pairs_of(model)],
    "to_prune": tds.to_prune,
}


@pytest.mark.parametrize("masker", MASKERS)
@pytest.mark.parametrize("remover", REMOVERS)
@pytest.mark.parametrize("copied", [False, True])
def test_removal_spares_an_owner_that_did_not_have_the_mask(masker, remover, copied):
    model = tied_model()
    MASKERS[masker](model)
    model = copy.deepcopy(model) if copied else model
    expected, untied = model(TOKENS), model[1].parametrizations.weight.original
    REMOVERS[remover](model)
    assert_equal(model(TOKENS), expected)
    assert any(parameter is untied for parameter in model.parameters())


@pytest.mark.parametrize(
    "mask", [lambda m: tds.double_score(m[2]), lambda m: by_hand((m[2], "weight"))]
)
def test_removal_unties_a_layer_that_was_masked_alone(mask):
    model = tied_model()
    mask(model)
    expected = model(TOKENS)
    with unchanged(model), pytest.raises(ValueError, match="tied"):
        tds.baked_state_dict(model)
    assert_equal(tds.remove(model)(TOKENS), expected)
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_layer_holds_none_of_its_siblings(duplicate):
    model = tied_model().append(nn.Linear(7, 500))
    tds.double_score(model, include=["0.weight", nn.Linear], amount=0.5)
    assert len(pickle.dumps(model[2])) < 500 * 7 * 4
    twin, kept = duplicate(model[2]), int(model[2].weight.count_nonzero())
    assert_equal(twin.weight, model[2].weight)
    with unchanged(model):
        train(twin, batches=[(torch.randn(7, 4), TOKENS)] * 3)
        assert int(tds.remove(twin).weight.count_nonzero()) == kept


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_copy_of_a_mask_that_was_registered_by_hand_caches_its_own_weight(whole_model):
    model = small_mlp()
    for name in ("weight", "bias"):
        by_hand((model[0], name))
    assert prune.is_pruned(model)
    twin = copy.deepcopy(model)[0] if whole_model else copy.deepcopy(model[0])
    for scores in tds.score_parameters(twin):
        scores.data.zero_()
    with parametrize.cached():
        assert model[0].weight.any() and model[0].bias.any()
        assert not twin.weight.any() and not twin.bias.any()
    assert not prune.is_pruned(tds.remove(model))


WRITES = [
    *(
        lambda layer, name=name: getattr(nn.init, name)(layer.weight)
        for name in ("zeros_", "normal_", "trunc_normal_", "xavier_uniform_", "orthogonal_", "eye_")
    ),
    lambda layer: layer.reset_parameters(),
    lambda layer: layer.bias.copy_(torch.ones(3)),
    lambda layer: layer.bias.data.copy_(torch.ones(3)),
    lambda layer: setattr(layer.bias, "data", torch.ones(3)),
    lambda layer: operator.iadd(layer.weight.data, 1),
    lambda layer: operator.setitem(layer.weight.data, 0, 1),
    lambda layer: layer.weight.detach().T[0].zero_(),
    lambda layer: layer.weight.data.chunk(3)[1].zero_(),
    lambda layer: torch.ones(3, out=layer.bias),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("fixed", [False, True])
def test_a_write_that_would_be_lost_is_refused(write, fixed):
    layer = tds.double_score(nn.Linear(6, 3))
    if fixed:
        tds.apply_masks(layer, tds.masks(layer))
    with unchanged(layer), pytest.raises(RuntimeError, match="assign to layer.weight"):
        write(layer)


def test_a_masked_weight_serves_as_any_tensor_does():
    layer, file = tds.double_score(nn.Linear(6, 3)), io.BytesIO()
    expected = layer.parametrizations.weight()
    with torch.no_grad():
        weight = layer.weight
    torch.save(weight, file)
    file.seek(0)
    for result in (
        torch.load(file),
        copy.deepcopy(weight),
        layer.weight.clone(),
        torch.compile(torch.clone, backend="aot_eager", fullgraph=True)(layer.weight),
        nn.Parameter(layer.weight),
        nn.Parameter(layer.weight.data),
    ):
        assert_equal(result, expected)
        nn.init.ones_(result)
    layer.weight = layer.weight
    assert type(layer.parametrizations.weight.original) is nn.Parameter
    assert_equal(layer.weight, expected)
    assert_equal(layer.weight, nn.Parameter(expected))
    assert f"{layer.bias[0]:.1f}" == f"{layer.bias.tolist()[0]:.1f}"
