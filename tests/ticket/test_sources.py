"""A ticket that saves can be loaded: it stores whatever its base cannot supply."""

import copy

import pytest
import torch
from support import assert_equal, batches_of, small_mlp, train
from torch import nn
from torch.optim.swa_utils import AveragedModel

import torchprune_ds as tds
from torchprune_ds.model.freshness import looks_drawn

X = torch.linspace(-2, 2, 24).view(4, 6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ticket.safetensors"


def stored(path):
    return {entry.name for entry in tds.read_ticket(path).tensors if entry.data is not None}


@pytest.mark.parametrize("seeded", [False, True])
def test_an_average_whose_frozen_weights_drifted(path, seeded):
    base = small_mlp()
    if seeded:
        tds.init_weights(base, 0, distribution="kaiming_normal")
    model = tds.double_score(copy.deepcopy(base))
    average = AveragedModel(model, avg_fn=lambda old, new, _: 0.99 * old + 0.01 * new)
    for _ in range(20):
        average.update_parameters(train(model))
    assert not torch.equal(average.module[0].parametrizations.weight.original, base[0].weight)
    tds.save_ticket(average.module, path)
    torch.testing.assert_close(
        tds.load_ticket(small_mlp() if seeded else base, path)(X), average(X)
    )
    assert not (seeded and stored(path))


@pytest.mark.parametrize("seed", [None, 1])
def test_a_seeded_model_that_was_resumed_from_its_state_dict(path, seed):
    first = train(tds.double_score(tds.init_weights(small_mlp(), 0)))
    resumed = tds.double_score(small_mlp() if seed is None else tds.init_weights(small_mlp(), seed))
    resumed.load_state_dict(first.state_dict())
    tds.save_ticket(resumed, path)
    assert_equal(tds.load_ticket(small_mlp(), path)(X), first(X))


def test_tensors_that_changed_after_masking_are_stored(path):
    base = small_mlp()
    model = tds.double_score(copy.deepcopy(base), exclude="2")
    model[0].weight = torch.randn(9, 6)
    model[2].bias.data += 1
    tds.save_ticket(model, path)
    assert stored(path) == {"0.weight", "2.bias"}
    assert_equal(tds.load_ticket(base, path)(X), model(X))


def test_a_plain_checkpoint_under_the_masks_becomes_the_base(path):
    base, model = small_mlp(), tds.double_score(small_mlp(), exclude="2")
    model.load_state_dict(base.state_dict(), strict=False)
    tds.save_ticket(model, path)
    assert not stored(path)
    assert_equal(tds.load_ticket(base, path)(X), model(X))


def test_a_fresh_layer_in_a_trained_model_is_stored(path):
    body = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
    train(nn.Sequential(body, nn.Linear(64, 3)), batches=batches_of(count=30))

    def build():
        return nn.Sequential(copy.deepcopy(body), nn.Linear(64, 5))

    model = tds.double_score(build(), start="dense")
    tds.save_ticket(model, path)
    assert stored(path) == {"1.weight", "1.bias"}
    assert_equal(tds.load_ticket(build(), path)(X), model(X))


INITIALISERS = [
    lambda weight: nn.init.kaiming_uniform_(weight, a=5**0.5),
    lambda weight: nn.init.trunc_normal_(weight, std=0.02),
    nn.init.trunc_normal_,
    nn.init.kaiming_normal_,
    nn.init.kaiming_uniform_,
    nn.init.xavier_uniform_,
    nn.init.orthogonal_,
]


@pytest.mark.parametrize("initialise", INITIALISERS)
@pytest.mark.parametrize("shape", [(2, 768), (10, 512), (300, 300), (64, 3, 7, 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_an_initialiser_draws_looks_drawn(initialise, shape, dtype):
    assert all(looks_drawn(initialise(torch.empty(shape)).to(dtype)) for _ in range(10))


def test_a_faint_direction_or_heavy_tails_do_not():
    noise = torch.randn(300, 300)
    assert not looks_drawn(noise + 0.15 * torch.randn(300, 1) * torch.randn(300))
    assert not looks_drawn(noise * noise.abs() ** 0.2)
