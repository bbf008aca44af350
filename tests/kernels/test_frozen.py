"""Frozen tensors are not read at every step, and yet no way of editing one goes unseen."""

import copy
import io

import numpy as np
import pytest
import torch
from support import assert_equal, sorted_mask
from torch import nn

import torchprune_ds as tds
from torchprune_ds.kernels.loops import masking, ranking


def masked_layer():
    layer = tds.init_weights(nn.Linear(301, 257, bias=False), 0)
    return layer, tds.DoubleScorePruning.apply(layer, "weight")


def frozen_tensor(layer, method, name):
    return method.competitors if name == "T" else layer.parametrizations.weight.original


def check(layer, method):
    weight = frozen_tensor(layer, method, "W")
    masked = layer.weight
    (grad,) = torch.autograd.grad(masked.sum(), method.scores)
    assert_equal(masked, weight * sorted_mask(method.scores, method.competitors))
    assert_equal(grad, weight.detach())


@pytest.fixture
def examined(monkeypatch):
    """The names of the frozen tensors that have been read through."""
    names = []
    for module, loop, name in ((ranking, "ascends", "T"), (masking, "pack_signs", "W")):

        def counted(*arguments, call=getattr(module, loop), name=name):  # noqa: B008
            names.append(name)
            return call(*arguments)

        monkeypatch.setattr(module, loop, counted)
    return names


def test_training_reads_each_frozen_tensor_once(examined):
    layer, _ = masked_layer()
    tds.fit(layer, [(torch.randn(4, 301), torch.arange(4))], epochs=3, progress=False)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)
    for _ in range(3):
        layer(torch.randn(4, 301)).sum().backward()
        optimizer.step()
        layer.state_dict()
    assert sorted(examined) == ["T", "W"]


def test_competitors_stay_sorted_and_can_be_searched_under_channels_last(examined):
    conv = tds.double_score(tds.init_weights(nn.Conv2d(90, 90, 3, bias=False), 0))
    conv.to(memory_format=torch.channels_last)
    for _ in range(3):
        assert conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert sorted(examined) == ["T", "W"]


def by_a_fused_optimizer(tensor, new):
    tensor.grad = tensor - new
    torch.optim.SGD([tensor], lr=1, fused=True).step()


EDITS = {
    "in place": lambda tensor, new: tensor.copy_(new),
    "data": lambda tensor, new: tensor.data.copy_(new),
    "a view": lambda tensor, new: tensor.data[100:].copy_(new[100:]),
    "out": lambda tensor, new: torch.mul(new, 1, out=tensor.data),
    "new data": lambda tensor, new: setattr(tensor, "data", new.clone()),
    "numpy": lambda tensor, new: np.copyto(tensor.numpy(), new.numpy()),
    "dlpack": lambda tensor, new: torch.from_dlpack(tensor.__dlpack__()).copy_(new),
    "storage": lambda tensor, new: tensor.untyped_storage().copy_(new.untyped_storage()),
    "shared memory": lambda tensor, new: tensor.share_memory_().data.copy_(new),
    "vector": lambda tensor, new: nn.utils.vector_to_parameters(new.view(-1), [tensor]),
    "fused optimizer": by_a_fused_optimizer,
    "compiled": lambda tensor, new: torch.compile(torch.Tensor.copy_, backend="aot_eager")(
        tensor.data, new
    ),
}


@pytest.mark.parametrize("name", ["T", "W"])
@pytest.mark.parametrize("edit", EDITS)
def test_every_edit_is_seen(name, edit):
    layer, method = masked_layer()
    tensor = frozen_tensor(layer, method, name)
    # The first values can again be spared a reading, and the second cannot.
    for new in (tensor * 1.03, tensor * torch.rand(tensor.shape).add(0.5)):
        check(layer, method)
        EDITS[edit](tensor, new)
        # Were a copy lazy, it would make the tensor look unwritten.
        copies = tensor.clone(), copy.deepcopy(tensor), tensor.t().reshape(-1)
        check(layer, method)
        assert_equal(copies[0], tensor)


@pytest.mark.parametrize("name", ["T", "W"])
@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize(
    "alias",
    [
        torch.Tensor.detach,
        lambda tensor: torch.from_numpy(tensor.numpy()),
        lambda tensor: torch.from_dlpack(tensor.__dlpack__()),
        lambda tensor: torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)),
    ],
)
def test_an_alias_that_is_kept_can_write_at_any_time(name, early, alias):
    layer, method = masked_layer()
    if not early:
        check(layer, method)
    other = alias(frozen_tensor(layer, method, name))
    for _ in range(2):
        check(layer, method)
        other[100:] *= 1.03
    check(layer, method)


def test_layers_that_share_memory_cannot_hide_an_edit_from_each_other():
    pairs = [masked_layer() for _ in range(2)]
    pairs[1][1].competitors = pairs[0][1].competitors
    for _ in range(3):
        for pair in pairs:
            check(*pair)
        pairs[0][1].competitors.data[::2] *= 1.03


@pytest.mark.parametrize("name", ["T", "W"])
@pytest.mark.parametrize("position", [0, 1024, 5000, -1])
def test_one_stray_entry_is_enough_to_be_read(name, position):
    layer, method = masked_layer()
    entries = frozen_tensor(layer, method, name).data.view(-1)
    entries[position] = 1e-3 if position else 1.0
    del entries
    check(layer, method)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_sorted_competitor_must_be_finite_too(bad):
    layer, method = masked_layer()
    check(layer, method)
    method.competitors.data[-1, -1] = bad
    with pytest.raises(RuntimeError, match="must be finite"):
        check(layer, method)


def test_watching_neither_moves_nor_copies_a_tensor():
    layer, method = masked_layer()
    tensors = [frozen_tensor(layer, method, name) for name in "TW"]
    addresses = [tensor.data_ptr() for tensor in tensors]
    check(layer, method)
    torch.save(layer.state_dict(), io.BytesIO())
    check(layer, method)
    assert [tensor.data_ptr() for tensor in tensors] == addresses


def test_freed_storage_is_an_error():
    layer, method = masked_layer()
    check(layer, method)
    method.competitors.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        check(layer, method)
