"""One tensor, by both routes."""

import copy
import warnings

import pytest
import torch
from support import assert_equal, small_mlp, sorted_mask, train, unchanged
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torchprune_ds as tds
from torchprune_ds import DoubleScorePruning


def register(layer, name, **options):
    method = DoubleScorePruning(getattr(layer, name), **options)
    parametrize.register_parametrization(layer, name, method)
    return method


routes = pytest.mark.parametrize("mask", [DoubleScorePruning.apply, register])


@routes
def test_scores_train_and_the_weight_and_competitors_stay(mask):
    layer = nn.Linear(6, 3)
    weight = layer.weight
    method = mask(layer, "weight")
    before = copy.deepcopy((weight, method.competitors, method.mask))
    train(layer, torch.optim.AdamW(layer.parameters(), 0.01, weight_decay=0.1), epochs=3)
    assert_equal((weight, method.competitors), before[:2])
    assert weight.grad is None and method.competitors.grad is None
    assert not torch.equal(method.mask, before[2])
    assert_equal(layer.weight, weight * sorted_mask(method.scores, method.competitors))


@routes
def test_train_weights_trains_only_the_kept(mask):
    layer = nn.Linear(6, 3)
    weight = layer.weight
    method = mask(layer, "weight", train_weights=True)
    layer.weight.sum().backward()
    assert_equal(weight.grad, method.mask.float())
    assert method.scores.grad.all()


@routes
def test_reading_and_removing(mask):
    layer = nn.Linear(6, 3)
    weight = layer.weight
    method = mask(layer, "weight")
    expected = weight.detach() * method.mask
    assert_equal(tds.masks(layer), {"weight": method.mask})
    assert_equal(tds.baked_state_dict(layer)["weight"], expected)
    tds.remove(layer)
    assert type(layer) is nn.Linear and layer.weight is weight and weight.requires_grad
    assert list(dict(layer.named_parameters())) == ["weight", "bias"]
    assert_equal(layer.weight, expected)


@routes
def test_removal_from_a_deep_copy_leaves_the_original_working(mask):
    layer = nn.Linear(6, 3)
    mask(layer, "weight")
    twin = tds.remove(copy.deepcopy(layer))
    assert_equal(layer.weight, twin.weight)


@routes
def test_a_second_application_is_refused(mask):
    layer = nn.Linear(6, 3)
    mask(layer, "weight")
    for again in (
        lambda: DoubleScorePruning.apply(layer, "weight"),
        lambda: tds.double_score(layer),
    ):
        with unchanged(layer), pytest.raises(ValueError, match="to_prune"):
            again()


def test_registering_twice_is_refused():
    layer = nn.Linear(6, 3)
    register(layer, "weight")
    with unchanged(layer), pytest.raises(ValueError, match="to_prune"):
        register(layer, "weight")


def test_both_meanings_of_apply():
    layer = nn.Linear(2, 2)
    method = DoubleScorePruning.apply(layer, "weight")
    assert isinstance(method, nn.Module) and isinstance(method, prune.BasePruningMethod)
    visited = []
    assert layer.apply(visited.append) is layer
    assert method in visited


def test_the_pruning_method_interface_of_a_live_method():
    layer = nn.Linear(6, 3)
    method = DoubleScorePruning.apply(layer, "weight")
    assert_equal(method.prune(torch.ones(3, 6)), method.mask.float())
    expected = method.apply_mask(layer)
    method.remove(layer)
    assert not prune.is_pruned(layer)
    assert_equal(layer.weight, expected)


def test_assignment_replaces_the_weight_and_keeps_the_mask():
    layer = nn.Linear(6, 3)
    method = DoubleScorePruning.apply(layer, "weight")
    layer.weight = torch.full((3, 6), 2.0)
    assert_equal(layer.weight, 2.0 * method.mask)
    with unchanged(layer), pytest.raises(ValueError, match="shape"):
        layer.weight = torch.ones(6, 3)


def test_importance_scores_set_the_order():
    layer = nn.Linear(4, 1)
    importance = torch.tensor([[1.0, -9.0, 3.0, 2.0]])
    method = DoubleScorePruning.apply(layer, "weight", amount=2, importance_scores=importance)
    assert method.mask.tolist() == [[False, True, True, False]]


def test_a_buffer_can_be_masked():
    module = nn.Module()
    module.register_buffer("table", torch.ones(50))
    mask = DoubleScorePruning.apply(module, "table").mask
    assert_equal(dict(tds.remove(module).named_buffers()), {"table": mask.float()})


def test_applying_to_both_owners_of_a_tie_shares_one_method():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = weight = first.weight
    assert DoubleScorePruning.apply(first, "weight") is DoubleScorePruning.apply(second, "weight")
    expected = first.weight
    prune.remove(first, "weight")
    assert_equal(second.weight, expected)
    prune.remove(second, "weight")
    assert first.weight is second.weight is weight and weight.requires_grad
    assert not prune.is_pruned(first) and not prune.is_pruned(second)


def test_an_attribute_error_keeps_its_cause():
    layer = nn.Linear(2, 2)
    del DoubleScorePruning.apply(layer, "weight").scores
    with pytest.raises(RuntimeError, match="no attribute 'scores'"):
        layer(torch.ones(2))


def test_a_score_that_turns_non_finite_is_an_error():
    layer = nn.Linear(2, 2)
    DoubleScorePruning.apply(layer, "weight").scores.data[0, 0] = torch.nan
    for call in (lambda: layer(torch.ones(2)), lambda: tds.masks(layer), lambda: tds.remove(layer)):
        with unchanged(layer), pytest.raises(RuntimeError, match="must be finite"):
            call()


def test_an_optimizer_built_before_masking_is_reported():
    model = small_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tds.double_score(model)
    with pytest.warns(UserWarning, match="in no optimizer"):
        train(model, optimizer)


def test_separate_optimizers_are_not_reported():
    model = small_mlp()
    weights = torch.optim.SGD(model.parameters(), 0.1)
    scores = torch.optim.SGD(tds.score_parameters(tds.double_score(model, train_weights=True)), 0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(5):
            model(torch.ones(6)).sum().backward()
            weights.step()
            scores.step()


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_removal_leaves_other_parametrizations(wrap):
    layer = wrap(nn.Linear(20, 3))
    theirs = layer.parametrizations.weight[0]
    originals = copy.deepcopy(dict(layer.parametrizations.weight.named_parameters()))
    train(tds.double_score(layer), batches=[(torch.randn(4, 20), torch.arange(4) % 3)]).eval()
    assert_equal(dict(layer.parametrizations.weight.named_parameters(recurse=False)), originals)
    expected = layer.weight
    assert (expected == 0).any()
    tds.remove(layer)
    torch.testing.assert_close(layer.weight, expected)
    assert layer.parametrizations.weight[0] is theirs
    assert all(p.requires_grad for p in layer.parameters())
    assert not any("scores" in name for name in layer.state_dict())


def test_baking_through_other_parametrizations():
    layer = tds.double_score(parametrizations.weight_norm(nn.Linear(20, 3)))
    plain = parametrizations.weight_norm(nn.Linear(20, 3))
    plain.load_state_dict(tds.baked_state_dict(layer))
    torch.testing.assert_close(plain.weight, layer.weight)
    layer = tds.double_score(parametrizations.spectral_norm(nn.Linear(20, 3)))
    with unchanged(layer), pytest.raises(ValueError, match="save_ticket"):
        tds.baked_state_dict(layer)


def test_a_parametrization_above_the_mask_survives():
    layer = tds.double_score(nn.Linear(5, 3))
    parametrize.register_parametrization(layer, "weight", nn.PReLU())
    expected = layer.weight
    state = tds.baked_state_dict(layer)
    assert_equal(tds.remove(layer).weight, expected)
    assert_equal(dict(state), dict(layer.state_dict()))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("wieght", {}, ValueError, "weight, bias"),
        ("count", {}, TypeError, "int64"),
        ("weight", {"amount": 1.5}, ValueError, "between 0 and 1"),
        ("weight", {"amount": 19}, ValueError, "18 entries"),
        ("weight", {"amount": True}, TypeError, "amount"),
        ("weight", {"amount": float("nan")}, ValueError, "amount"),
        ("weight", {"start": "full"}, ValueError, "start must be"),
        ("weight", {"start": torch.ones(3)}, ValueError, "shape"),
        ("weight", {"competitors": torch.zeros(3, 6)}, ValueError, "zero"),
        ("weight", {"competitors": torch.ones(3, 6), "amount": 1}, ValueError, "neither"),
        ("weight", {"importance_scores": torch.ones(6)}, ValueError, "shape"),
        ("weight", {"importance_scores": torch.full((3, 6), torch.inf)}, ValueError, "finite"),
        ("weight", {"seed": "1"}, TypeError, "seed"),
    ],
)
def test_bad_input_changes_nothing(name, options, error, message):
    layer = nn.Linear(6, 3)
    layer.count = nn.Parameter(torch.arange(3), requires_grad=False)
    with unchanged(layer), pytest.raises(error, match=message):
        DoubleScorePruning.apply(layer, name, **options)


def test_a_method_of_the_wrong_shape_or_without_scores_is_refused():
    layer = nn.Linear(6, 3)
    for method in (DoubleScorePruning(torch.ones(6, 3)), DoubleScorePruning()):
        with unchanged(layer), pytest.raises((ValueError, TypeError), match="shape|has no scores"):
            parametrize.register_parametrization(layer, "weight", method)


def test_a_random_start_lies_among_given_competitors():
    layer = nn.Linear(40, 40)
    method = DoubleScorePruning.apply(layer, "weight", competitors=100 * torch.rand(40, 40) + 1)
    assert 0.4 < method.mask.float().mean() < 0.6


def test_conversions_that_swap_tensors():
    layer = nn.Linear(6, 3)
    mask = DoubleScorePruning.apply(layer, "weight").mask
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert_equal(layer.double().weight != 0, mask)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
