"""``make_optimizer`` is an ordinary optimizer."""

import copy
import io

import pytest
import torch
from support import assert_equal, batches_of, small_cnn, small_mlp, train
from torch import nn

import torchprune_ds as tds
from torchprune_ds.experiments import mlp

BATCHES = batches_of((2, 5, 5), count=6)
KINDS = [{}, {"amount": 0.5}, {"start": "dense"}, {"start": "dense", "train_weights": True}]


def masked(options):
    torch.manual_seed(0)
    return tds.double_score(small_cnn(), keep_trainable="1", **options)


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def loop(model, optimizer, scheduler, batches):
    for batch in batches:
        train(model, optimizer, [batch])
        scheduler.step()


def fitted(options):
    model = masked(options)
    tds.fit(model, BATCHES, epochs=5, loss_fn=nn.functional.cross_entropy)
    return model.state_dict()


@pytest.mark.parametrize("options", KINDS)
def test_an_own_loop_takes_the_steps_of_fit(options):
    model = masked(options)
    loop(model, *tds.make_optimizer(model, steps=30), BATCHES * 5)
    assert_equal(model.state_dict(), fitted(options))


@pytest.mark.parametrize("options", KINDS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_state_dicts_resume_exactly(options, layout):
    first, second = (masked(options).to(memory_format=layout) for _ in range(2))
    parts, file = (first, *tds.make_optimizer(first, steps=30)), io.BytesIO()
    loop(*parts, BATCHES * 3)
    torch.save([part.state_dict() for part in parts], file)
    file.seek(0)
    train(second, batches=BATCHES)
    resumed = second, *tds.make_optimizer(second, steps=30)
    for part, state in zip(resumed, torch.load(file), strict=True):
        part.load_state_dict(state)
    for run in (parts, resumed, copy.deepcopy(parts)):
        loop(*run, BATCHES * 2)
        assert_equal(run[0].state_dict(), first.state_dict())


@pytest.mark.parametrize("options", KINDS)
def test_closures_and_a_grad_scaler(options):
    model, scaled = masked(options), masked(options)
    optimizer, scheduler = tds.make_optimizer(model, steps=30)
    for batch in BATCHES * 5:
        optimizer.zero_grad()
        assert optimizer.step(lambda batch=batch: loss_of(model, batch).backward() or 7) == 7
        scheduler.step()
    (optimizer, scheduler), scaler = (
        tds.make_optimizer(scaled, steps=30),
        torch.amp.GradScaler("cpu"),
    )
    for batch in BATCHES * 5:
        optimizer.zero_grad()
        scaler.scale(loss_of(scaled, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert_equal([model.state_dict(), scaled.state_dict()], [fitted(options)] * 2)


def test_other_parameters_get_adamw():
    model = small_mlp()
    twin, extra = copy.deepcopy(model), model[2].requires_grad_(False)
    optimizer, _ = tds.make_optimizer(model, steps=1, lr=0.01, weight_decay=0.5)
    optimizer.add_param_group({"params": extra.requires_grad_(True).parameters(), "lr": 0.01})
    rest = {"params": list(twin.parameters())[1:], "weight_decay": 0}
    oracle = torch.optim.AdamW([{"params": twin[0].weight}, rest], 0.01, weight_decay=0.5)
    torch.testing.assert_close(
        train(model, optimizer).state_dict(), train(twin, oracle).state_dict()
    )


def test_a_warm_start_gets_rmsprop():
    model = tds.double_score(small_mlp(), start="dense")
    twin = copy.deepcopy(model)
    train(model, tds.make_optimizer(model, steps=1, lr=3e-4)[0], epochs=3)
    train(twin, torch.optim.Adam(twin.parameters(), 3e-4, (0.0, 0.99), eps=1e-15), epochs=3)
    assert tds.summary(model).density < 1
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def gain(normalised, is_near, **options):
    """Its peak on a task that the weights solve already, or that half of them spoil."""
    layers = nn.Linear(50, 50, bias=False), nn.BatchNorm1d(50) if normalised else nn.LayerNorm(50)
    model = nn.Sequential(*layers)
    teacher = copy.deepcopy(model).requires_grad_(False)
    teacher[0].weight *= is_near | (torch.rand(50, 50) < 0.5)
    optimizer, scheduler = tds.make_optimizer(
        tds.double_score(model, start="dense"), 100, **options
    )
    gains = []
    for x in torch.randn(50, 256, 50):
        optimizer.zero_grad()
        (model(x) - teacher(x) + 0.1 * torch.randn(256, 50)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        gains.append(optimizer.param_groups[0].get("gain", 1))
    return max(gains)


def test_the_rate_grows_only_under_batch_norm_and_while_the_changes_help():
    assert gain(normalised=True, is_near=False) > 4
    assert gain(normalised=True, is_near=True) < 2
    assert gain(normalised=False, is_near=False) == 1
    assert gain(normalised=True, is_near=False, lr=1e-4) == 1


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("train_weights", [False, True])
def test_the_default_rate_does_not_harm_a_trained_model(normalised, train_weights):
    base, data = mlp(6, 64, 64, 3), batches_of(count=400, size=32)
    if normalised:
        base.insert(2, nn.BatchNorm1d(64))
    options = {"epochs": 1, "loss_fn": nn.functional.cross_entropy}
    tds.fit(base, data, lr=0.003, **options)
    held_out = batches_of(size=500, seed=1)
    for steps in (1, 3, 10, 30, 100):
        model = tds.double_score(copy.deepcopy(base), start="dense", train_weights=train_weights)
        # Any training moves BatchNorm's running statistics.
        still = copy.deepcopy(base)
        tds.fit(still, data[:steps], lr=1e-30, **options)
        tds.fit(model, data[:steps], **options)
        assert tds.evaluate(model, held_out).loss < 1.03 * tds.evaluate(still, held_out).loss


@pytest.mark.parametrize("options", [{"steps": 0}, {"steps": 1.5}, {"lr": 0}, {"weight_decay": -1}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match="must be"):
        tds.make_optimizer(small_mlp(), **({"steps": 1} | options))
