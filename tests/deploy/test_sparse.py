import copy

import pytest
import torch
from support import small_mlp, unchanged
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
