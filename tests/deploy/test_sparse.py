import copy

import pytest
import torch
from support import small_mlp, tiny_gpt2, unchanged
from torch import nn

import torchprune_ds as tds
from torchprune_ds.deploy import sparse


@pytest.mark.parametrize("shape", [(6,), (1, 6), (5, 6), (2, 3, 6), (0, 6)])
def test_outputs_match_and_only_sparse_layers_convert(shape):
    model = tds.edge_popup(small_mlp(), {"0.weight": 0.8, "2.weight": 0.1}, exclude="*.bias")
    x = torch.randn(shape)
    expected = model(x)
    tds.to_sparse(model, max_density=0.3)
    assert model[0].weight.is_sparse_csr and type(model[2]) is nn.Linear
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(copy.deepcopy(model)(x), expected)


@pytest.mark.parametrize("faster", [False, True])
def test_by_default_a_timing_decides(faster, monkeypatch):
    seconds = iter([1.0, 2.0] if faster else [1.0, 1.1])
    monkeypatch.setattr(sparse.timeit, "repeat", lambda run, number: [run() * 0 + next(seconds)])
    assert tds.to_sparse(tds.edge_popup(nn.Linear(9, 9), 0.9)).weight.is_sparse_csr == faster


@torch.no_grad()
def test_a_transformer_still_runs():
    model = tds.edge_popup(nn.Transformer(4, 2, 1, 1, 8, batch_first=True), 0.8).eval()
    x = torch.randn(2, 3, 4)
    expected = model(x, x)
    torch.testing.assert_close(tds.to_sparse(model, max_density=1)(x, x), expected)
    assert model.decoder.layers[0].linear1.weight.is_sparse_csr


def test_bad_input_changes_nothing():
    model = tds.double_score(small_mlp())
    with unchanged(model), pytest.raises(ValueError, match="batch_size"):
        tds.to_sparse(model, batch_size=0)


def converted(amount, max_density=1):
    return tds.to_sparse(tds.edge_popup(small_mlp(), amount), max_density=max_density)


@pytest.mark.parametrize("source_density", [0, 1])
@pytest.mark.parametrize("target_density", [0, 1])
def test_a_state_dict_loads_whatever_was_converted(source_density, target_density):
    source, target = converted(0.8, source_density), converted(0.6, target_density)
    target.load_state_dict(source.state_dict())
    x = torch.randn(5, 6)
    torch.testing.assert_close(target(x), source(x))
    with pytest.raises(RuntimeError, match="0.weight"):
        target.load_state_dict(source.state_dict() | {"0.weight": torch.ones(2, 2)})


def test_a_stored_state_dict_of_three_buffers_opens():
    layer = tds.to_sparse(nn.Linear(3, 2, bias=False), max_density=1)
    parts = {"row_starts": [0, 1, 3], "columns": [2, 0, 1], "values": [1.0, 2.0, 3.0]}
    layer.load_state_dict({name: torch.tensor(part) for name, part in parts.items()})
    assert layer(torch.eye(3)).T.tolist() == [[0, 0, 1], [2, 3, 0]]


def test_export():
    model, x = converted(0.8), torch.randn(2, 5, 6)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    x = torch.randn(3, 5, 6)
    torch.testing.assert_close(program.module()(x), model(x))


def test_gpt2_converts_and_saves(tmp_path):
    model, tokens = tds.edge_popup(tiny_gpt2(), 0.8), torch.arange(6)[None]
    expected = model(tokens).logits
    tds.to_sparse(model, max_density=0.3).save_pretrained(tmp_path)
    assert isinstance(model.transformer.h[0].mlp.c_fc, sparse.SparseLinear)
    twin = tds.to_sparse(tds.edge_popup(tiny_gpt2(), 0.9), max_density=0.3)
    twin.load_state_dict(model.state_dict())
    for each in (model, twin, type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(each(tokens).logits, expected)
