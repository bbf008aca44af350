"""What every comparison method promises."""

import copy

import pytest
import torch
from support import assert_equal, batches_of, masked_by_hand, small_cnn, small_mlp, unchanged
from torch import nn

import torchprune_ds as tds
from torchprune_ds.experiments.registry import METHODS, trains

BATCHES = batches_of((2, 5, 5))
NAMES = ["0.weight", "0.bias", "4.weight", "4.bias"]
every_method = pytest.mark.parametrize("name", METHODS)


def run(name, model, batches, amount, **options):
    options |= {"epochs": 2} if trains(name) else {}
    options |= {"rigl": {"interval": 2}, "imp": {"rate": 0.5}, "synflow": {"rounds": 5}}.get(
        name, {}
    )
    return METHODS[name](model, batches, nn.functional.cross_entropy, amount, **options)


def kept(masks):
    return sum(int(mask.sum()) for mask in masks.values())


@every_method
@pytest.mark.parametrize(("amount", "count"), [(0.7, 56), (10, 177), (0, 187), (1.0, 0)])
def test_the_count_is_exact_on_tied_weights_and_the_model_is_untouched(name, amount, count):
    model = tds.init_weights(small_cnn(), 0)
    with unchanged(model):
        masks = run(name, model, BATCHES, amount)
    assert kept(masks) == count and list(masks) == NAMES
    assert all(
        m.dtype == torch.bool and m.shape == model.get_parameter(n).shape for n, m in masks.items()
    )
    assert all(p.grad is None for p in model.parameters())


@every_method
def test_selectors_and_repeatability(name):
    model, results = small_cnn(), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(dict(run(name, model, BATCHES, 0.5, include=nn.Linear, exclude="*.bias")))
    assert list(results[0]) == ["4.weight"]
    assert_equal(*results)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(5, 4), nn.GRU(4, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.unused, self.head = nn.Linear(4, 4), nn.Linear(4, 3)
        self.encoder.linear2.weight = self.encoder.linear1.weight

    def forward(self, tokens):
        return self.head(self.encoder(self.gru(self.embed(tokens))[0]).mean(1))


@every_method
def test_any_module_and_dict_batches(name):
    batches = [{"tokens": torch.randint(5, (8, 3)), "labels": torch.randint(3, (8,))}] * 3
    masks = run(name, Mixed(), batches, 100)
    assert sum(mask.numel() for mask in masks.values()) - kept(masks) == 100
    assert "encoder.linear2.weight" not in masks and "embed.weight" not in masks


@every_method
def test_masks_go_everywhere(name, tmp_path):
    model, x = small_cnn().eval(), BATCHES[0][0]
    masks = run(name, model, BATCHES, 0.6)
    expected = masked_by_hand(model, masks)(x)
    assert_equal(tds.double_score(copy.deepcopy(model), start=masks)(x), expected)
    masked = tds.apply_masks(copy.deepcopy(model), masks)
    tds.save_ticket(masked, tmp_path / "ticket")
    assert_equal(tds.to_prune(masked)(x), expected)
    assert_equal(tds.load_ticket(model, tmp_path / "ticket")(x), expected)


@pytest.mark.parametrize("name", filter(trains, METHODS))
def test_trained_and_rewound_networks(name):
    model = small_cnn()
    found = run(name, model, BATCHES, 0.6)
    rewound, trained = tds.baked_state_dict(found.rewound), tds.baked_state_dict(found.trained)
    assert_equal(dict(rewound), dict(masked_by_hand(model, found).state_dict()))
    assert_equal(tds.masks(found.trained), dict(found))
    assert torch.equal(trained["4.weight"], rewound["4.weight"]) == (
        name in ("double_score", "edge_popup")
    )


@every_method
def test_bad_input(name):
    with pytest.raises(ValueError, match="amount"):
        run(name, small_mlp(), batches_of(), 1.5)
    with pytest.raises(ValueError, match="already masked"):
        run(name, tds.double_score(small_mlp()), batches_of(), 0.5)
