"""A state dict gives the mask and the recipe that it was saved with."""

import copy

import pytest
import safetensors.torch
import torch
from support import assert_equal, batches_of, small_mlp, train

import torchprune_ds as tds


def reloaded(model):
    return safetensors.torch.load(safetensors.torch.save(model.state_dict()))


@pytest.mark.parametrize("mask", [tds.double_score, tds.edge_popup])
@pytest.mark.parametrize("assign", [False, True])
def test_another_amount_gives_way_to_the_saved_one(mask, assign):
    saved, model = train(mask(small_mlp(), amount=0.9)), mask(small_mlp(), amount=0.5)
    model.load_state_dict(reloaded(saved), assign=assign)
    twin = copy.deepcopy(model)
    assert_equal([tds.masks(model), tds.masks(twin)], [tds.masks(saved)] * 2)
    assert_equal(tds.masks(train(model)), tds.masks(train(saved)))


def test_loading_one_layer_leaves_a_global_amount_as_it_is():
    model = tds.double_score(small_mlp(), amount=60)
    model[0].load_state_dict(tds.double_score(small_mlp(), amount=10)[0].state_dict())
    assert tds.summary(model).total.kept == 33


@pytest.mark.parametrize("order", [1, -1])
def test_a_global_amount_and_one_for_each_tensor_are_not_confused(order):
    model, other = [mask(small_mlp(), amount=0.5) for mask in (tds.double_score, tds.edge_popup)][
        ::order
    ]
    with pytest.raises(RuntimeError, match="keep"):
        model.load_state_dict(other.state_dict())


@pytest.mark.parametrize(("saved_start", "start"), [("dense", "random"), ("random", "dense")])
def test_fit_follows_the_saved_start(saved_start, start):
    saved, model = (tds.double_score(small_mlp(), start=s) for s in (saved_start, start))
    model.load_state_dict(reloaded(saved))
    for trained in (saved, model):
        tds.fit(trained, batches_of(), epochs=1)
    assert_equal(tds.score_parameters(model), tds.score_parameters(saved))


def test_overwriting_the_buffers_changes_no_setting():
    model = tds.edge_popup(small_mlp(), 0.5, start="dense")
    expected = copy.deepcopy(model.state_dict())
    for buffer in model.buffers():
        buffer.zero_()
    assert_equal(model.state_dict(), expected)


@pytest.mark.parametrize("amount", [None, 0.5])
@pytest.mark.parametrize("start", ["random", "dense"])
def test_to_empty_draws_the_scores(amount, start):
    with torch.device("meta"):
        model = tds.double_score(torch.nn.Linear(40, 40), amount=amount, start=start)
    # This fills new memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        model.to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    expected = 1 if start == "dense" and amount is None else 0.5
    assert tds.summary(model).density == pytest.approx(expected, abs=0.05)
