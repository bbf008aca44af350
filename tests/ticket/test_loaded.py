"""A model with a loaded ticket is a plain one, and still knows its masks."""

import copy
import pickle

import pytest
import torch
from support import assert_equal, masked_by_hand, small_mlp, train, unchanged
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

import torchprune_ds as tds

X = torch.linspace(-2, 2, 24).view(4, 6)


@pytest.fixture
def base():
    return small_mlp()


@pytest.fixture
def adapted(base):
    return train(tds.double_score(copy.deepcopy(base)))


@pytest.fixture
def path(adapted, tmp_path):
    tds.save_ticket(adapted, tmp_path / "ticket")
    return tmp_path / "ticket"


@pytest.fixture
def loaded(base, path):
    return tds.load_ticket(copy.deepcopy(base), path)


def test_it_is_plain(base, adapted, loaded):
    assert type(loaded[0]) is nn.Linear and not prune.is_pruned(loaded)
    assert_equal(loaded.state_dict(), masked_by_hand(base, tds.masks(adapted)).state_dict())
    assert b"torchprune_ds." not in pickle.dumps(loaded)
    assert_equal(torch.export.export(loaded, (X,)).module()(X), adapted(X))


def test_an_average_of_it_goes_back_to_the_base(base, loaded):
    average = AveragedModel(loaded)
    for _ in range(3):
        average.update_parameters(loaded)
    assert_equal(tds.unload_ticket(average.module).state_dict(), base.state_dict())


def test_an_adapter_merges_and_closes_the_way_back(base, loaded, path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        loaded, peft.LoraConfig(target_modules="0", init_lora_weights=False)
    )
    expected = model(X)
    merged = model.merge_and_unload()
    torch.testing.assert_close(merged(X), expected)
    for step_back in (tds.unload_ticket, lambda model: tds.load_ticket(model, path)):
        with unchanged(merged), pytest.raises(ValueError, match="0.weight was written to"):
            step_back(merged)
    tds.save_ticket(merged, path)
    torch.testing.assert_close(tds.load_ticket(base, path)(X), expected)


def test_it_quantises_as_a_plain_model_does(base, adapted, loaded):
    quantization = pytest.importorskip("torchao.quantization")
    by_hand = masked_by_hand(base, tds.masks(adapted))
    for model in (loaded, by_hand):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert_equal(loaded(X), by_hand(X))
    assert tds.summary(loaded).density == pytest.approx(tds.summary(adapted).density, abs=0.05)
    with pytest.raises(TypeError, match="quantised"):
        tds.unload_ticket(loaded)


def test_loading_the_base_over_it_and_then_a_ticket(base, adapted, loaded, path):
    loaded.load_state_dict(base.state_dict())
    assert_equal(tds.load_ticket(loaded, path)(X), adapted(X))
    assert_equal(tds.unload_ticket(loaded).state_dict(), base.state_dict())


def test_torchs_format_gets_the_original_weights(base, adapted, loaded):
    tds.to_prune(loaded)
    assert_equal(loaded[0].weight_orig, base[0].weight)
    assert_equal(loaded[0].weight_mask.bool(), tds.masks(adapted)["0.weight"])


def test_a_resized_layer_has_no_mask_and_no_way_back(loaded):
    loaded[2].bias = nn.Parameter(torch.ones(30))
    assert "2.bias" not in tds.masks(loaded)
    with pytest.raises(ValueError, match="2.bias was written to"):
        tds.unload_ticket(loaded)


def test_remove_makes_it_permanent(adapted, loaded):
    tds.unload_ticket(tds.remove(loaded))
    assert not tds.masks(loaded) and loaded[0].weight.requires_grad
    assert_equal(loaded(X), adapted(X))
