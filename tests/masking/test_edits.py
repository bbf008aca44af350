"""No way of editing W or T goes unseen, and nothing that reads them disturbs a layer."""

import numpy as np
import pytest
import torch
from support import TESTS, assert_equal, run_python, sorted_mask
from torch import nn

import torchprune_ds as tds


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
    for new in (tensor * 1.03, tensor * torch.rand(tensor.shape).add(0.5)):
        check(layer, method)
        EDITS[edit](tensor, new)
        check(layer, method)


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
def test_storage_can_be_freed_and_refilled_as_offloaders_do(name):
    layer, method = masked_layer()
    check(layer, method)
    tensor = frozen_tensor(layer, method, name)
    values, size = tensor.detach() * 1.03, tensor.nbytes
    tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(size)
    tensor.copy_(values)
    check(layer, method)


def test_serving_beside_a_thread_that_reads_the_model():
    assert run_python(TESTS / "scripts/serving.py", 6000) == "0 wrong in 6000 calls\n"


def test_freed_storage_is_an_error():
    layer, method = masked_layer()
    check(layer, method)
    method.competitors.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        check(layer, method)
