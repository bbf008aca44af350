import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from architectures import LANGUAGE, TOKENS, VISION, Joined, family, lively, networks
from hypothesis import given, settings
from hypothesis import strategies as st
from support import TESTS, assert_equal, masked_by_hand, unchanged
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchprune_ds as tds


def run(model, batch):
    with torch.no_grad():
        return model(**batch).logits if isinstance(batch, dict) else model(batch)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def multiply_adds(model, batch):
    with FlopCounterMode(display=False) as counter:
        run(model, batch)
    return counter.get_total_flops() // 2


def masked(model, batch, amount=0.3, **options):
    return tds.double_score(model, pattern="channels", amount=amount, example=batch, **options)


def assert_same(first, second, batch):
    torch.testing.assert_close(run(first, batch), run(second, batch), rtol=1e-4, atol=1e-4)


def assert_sizes_are_right(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            assert layer.weight.shape == (layer.out_features, layer.in_features)
        elif isinstance(layer, nn.Conv2d):
            assert layer.weight.shape[:2] == (layer.out_channels, layer.in_channels // layer.groups)
        elif isinstance(layer, nn.BatchNorm2d):
            assert len(layer.running_mean) == layer.num_features


@pytest.mark.parametrize("name", VISION)
def test_vision_families(name):
    dense, x = family(name)
    model = masked(copy.deepcopy(dense), x)
    with unchanged(model):
        small = tds.shrink(model)
    assert_same(small, masked_by_hand(dense, tds.masks(model)), torch.randn(3, 3, 32, 32))
    assert [type(m) for m in small.modules()] == [type(m) for m in dense.modules()]
    assert_sizes_are_right(small)
    assert 0.28 < 1 - size(small) / size(dense) < 0.32
    assert tds.summary(small).widths.parameters == (size(dense), size(small))
    small.train()(x).sum().backward()
    assert all(parameter.grad is not None for parameter in small.parameters())


@pytest.mark.parametrize("name", LANGUAGE)
def test_language_families_lose_heads_and_neurons_and_generate_with_a_cache(name, tmp_path):
    dense, batch = family(name)
    model = masked(copy.deepcopy(dense), batch, 0.5)
    small, expected = tds.shrink(model), masked_by_hand(dense, tds.masks(model))
    rows = tds.summary(small).widths.rows
    assert [row.kind for row in rows if row.kept < row.size] == ["heads", "channels"] * 2
    matrices = (
        sum(p.numel() for n, p in dense.named_parameters() if p.dim() == 2 and ".0." in n) * 2
    )
    assert (size(dense) - size(small)) / matrices == pytest.approx(0.51, abs=0.02)
    tds.save_ticket(small, tmp_path / "ticket.safetensors")
    for each in (small, tds.from_ticket(tmp_path)):
        assert_same(each, expected, {"input_ids": torch.randint(19, (3, 9))})
        if name != "bert":
            options = {"max_new_tokens": 6, "do_sample": False, **TOKENS}
            assert_equal(each.generate(**options), expected.generate(**options, use_cache=False))


@pytest.mark.parametrize("name", LANGUAGE)
def test_uniform_widths_load_with_stock_code(name, tmp_path):
    dense, batch = family(name)
    small = tds.shrink(masked(copy.deepcopy(dense), batch, 0.3, uniform=True))
    small.save_pretrained(tmp_path)
    assert_same(type(dense).from_pretrained(tmp_path), small, batch)
    assert size(small) < 0.9 * size(dense)
    reasons = set(tds.summary(masked(dense, batch, uniform=True)).widths.whole.values())
    assert ("the configuration has no setting for them" in reasons) == (name != "llama")


@settings(max_examples=20)
@given(networks(), st.integers(0, 9))
def test_generated_architectures(dense, seed):
    model = masked(copy.deepcopy(dense), torch.randn(1, 3, 3, 3), None, seed=seed)
    small, x = tds.shrink(model), torch.randn(4, 3, 3, 3)
    assert_same(small, masked_by_hand(dense, tds.masks(model)), x)
    assert_sizes_are_right(small)
    widths = tds.summary(model).widths
    assert widths.parameters[1] == size(small) < size(dense)
    assert widths.multiply_adds == (multiply_adds(dense, x[:1]), multiply_adds(small, x[:1]))


def chain(*middle):
    layers = nn.Linear(4, 16), *middle, nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2)
    return lively(nn.Sequential(*layers))


X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.mark.parametrize(
    "middle, reason",
    [
        (nn.LayerNorm(16), "layer_norm in 1 needs all of them"),
        (Joined(lambda x: x.sort(1).values, nn.Identity()), "sort in 1"),
        (Joined(lambda x: x * torch.arange(16), nn.Identity()), "mul in 1"),
        (Joined(lambda x: x.view(-1, 16), nn.Identity()), "1 fails at a smaller size"),
        (Joined(lambda x: x / x.shape[1], nn.Identity()), "the output of 2 is off by"),
    ],
)
def test_what_cannot_be_cut_is_left_whole_and_listed(middle, reason):
    model = masked(chain(middle), X)
    table = tds.summary(model)
    assert (
        list(table.widths.whole) == ["0"] and reason in str(table) and reason in table._repr_html_()
    )
    assert_same(small := tds.shrink(model), model, X)
    assert small[0].out_features == 16 > small[2].out_features


def test_a_layer_that_only_training_uses_keeps_its_inputs():
    class Helped(nn.Linear):
        def forward(self, x):
            return x + super().forward(x).mean() if self.training else x

    small = tds.shrink(masked(chain(Helped(16, 3)), X))
    assert small.train()(X).shape == (3, 2) and small[0].out_features == 16


def test_a_mismatch_names_the_place_and_changes_nothing():
    model = masked(chain(Joined(lambda x: x * (1 + (x.shape[1] == 15)), nn.Identity())), X, None)
    masks = {name: torch.ones_like(mask) for name, mask in tds.masks(model).items()}
    masks["2.weight"][:, 5] = False
    tds.apply_masks(model, masks)
    with unchanged(model), pytest.raises(RuntimeError, match="the output of 2 is off"):
        tds.shrink(model)


def test_a_ticket_of_masks_or_of_the_shrunk_model_rebuilds_it(tmp_path):
    dense, x = family("mobilenet")
    model = tds.compress(copy.deepcopy(dense), [x, -x], 0.5, pattern="channels", progress=False)
    tds.save_ticket(model, tmp_path / "masks")
    tds.save_ticket(small := tds.shrink(model), tmp_path / "small")
    again = tds.shrink(tds.load_ticket(copy.deepcopy(dense), tmp_path / "masks"), x)
    for rebuilt in (
        again,
        tds.load_ticket(dense, tmp_path / "small"),
        tds.shrink(tds.remove(model), x),
    ):
        assert_equal(rebuilt.state_dict(), small.state_dict())
        assert repr(rebuilt) == repr(small)
    other = family("densenet")[0]
    with unchanged(other), pytest.raises(tds.TicketError, match="another architecture"):
        tds.load_ticket(other, tmp_path / "small")


def test_a_shrunk_model_can_be_pruned_again_and_still_reloads(tmp_path):
    small = tds.shrink(masked(tds.shrink(masked(chain(), X)), X))
    tds.save_ticket(tds.compress(small, [X], 0.5, progress=False), tmp_path / "ticket")
    assert_equal(tds.load_ticket(chain(), tmp_path / "ticket")(X), small(X))
    assert tds.summary(small).widths is None


def test_it_exports():
    dense, x = family("mobilenet")
    model = masked(dense, x)
    assert_same(torch.export.export(tds.shrink(model), (x,)).module(), model, x)


def test_a_stored_version_3_ticket_opens():
    model = tds.load_ticket(chain(nn.BatchNorm1d(16)), TESTS / "fixtures/v3-shrunk.safetensors")
    expected = safetensors.torch.load_file(TESTS / "fixtures/v3-shrunk-expected.safetensors")
    assert_equal(dict(model.state_dict()), expected)
    assert model[0].out_features == model[1].num_features == len(expected["0.bias"]) < 16


def test_a_pickle_holds_neither_the_example_nor_this_library():
    model, secret = masked(chain(), X), X.numpy().tobytes()
    torch.save(model, file := io.BytesIO())
    assert secret not in file.getvalue()
    assert b"torchprune_ds." not in pickle.dumps(tds.shrink(copy.deepcopy(model)))
    with pytest.raises(ValueError, match="example="):
        tds.shrink(pickle.loads(pickle.dumps(model)))


def test_check_module_shrinks():
    tds.testing.check_module(chain(nn.BatchNorm1d(16)), X, pattern="channels", max_examples=2)
    fickle = Joined(lambda x: x * (1 + (x.shape[1] < 11)), nn.Identity())
    with pytest.raises(AssertionError, match="is off by"):
        tds.testing.check_module(chain(fickle), X, pattern="channels", amount=0.8)
