"""Accumulation, clipping, mixed precision, stopping early, and what hooks see."""

import copy

import pytest
import torch
from support import assert_equal, batches_of, small_mlp, unchanged
from torch import nn

import torchprune_ds as tds

((X, Y),) = batches_of(count=1, size=20)
LOSS = nn.functional.cross_entropy


def hook(**methods):
    result = tds.Hook()
    vars(result).update(methods)
    return result


def sgd_step(model, batches, **options):
    tds.fit(
        model,
        batches,
        epochs=1,
        loss_fn=LOSS,
        optimizer=torch.optim.SGD(model.parameters(), 1),
        **options,
    )
    return nn.utils.parameters_to_vector(model.parameters())


def gradient_of(model):
    return nn.utils.parameters_to_vector(
        torch.autograd.grad(LOSS(model(X), Y), list(model.parameters()))
    )


def test_uneven_batches_accumulate_to_the_joined_one():
    model, losses = small_mlp(), []
    expected = nn.utils.parameters_to_vector(model.parameters()) - gradient_of(model)
    loss, parts = LOSS(model(X), Y).item(), list(zip(X.split(9), Y.split(9), strict=True))
    hooks = [hook(after_step=lambda state: losses.append(state.loss))]
    torch.testing.assert_close(sgd_step(model, parts, accumulate=4, hooks=hooks), expected)
    assert losses == pytest.approx([loss])


@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_clipping_sees_the_unscaled_gradient(autocast):
    model = small_mlp()
    expected = nn.utils.parameters_to_vector(model.parameters())
    expected = expected - 0.05 * nn.functional.normalize(gradient_of(model), dim=0)
    actual = sgd_step(model, [(X, Y)], max_grad_norm=0.05, autocast=autocast)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_mixed_precision_learns(autocast):
    model, dtypes = tds.double_score(tds.init_weights(small_mlp(), 0)), set()
    model.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
    history = tds.fit(model, batches_of(count=30), epochs=3, autocast=autocast)
    assert dtypes == {autocast} and history.loss[-1] < 0.9 * history.loss[0]


def test_an_overflow_in_float16_skips_the_update():
    model = tds.double_score(small_mlp())
    with unchanged(model):
        tds.fit(
            model, [(X, Y)], epochs=1, autocast=torch.float16, loss_fn=lambda *a: 1e4 * LOSS(*a)
        )


@pytest.mark.parametrize(("options", "epochs"), [({"keep_best": True}, 7), ({"patience": 2}, 5)])
def test_the_best_epoch_is_kept(options, epochs):
    model, states, losses = tds.double_score(small_mlp()), [], iter([5, 6, 2, 3, 2, 4, 3])
    history = tds.fit(
        model,
        batches_of(),
        epochs=7,
        validation=[(X, Y)],
        loss_fn=lambda *args: LOSS(*args) if model.training else torch.tensor(float(next(losses))),
        hooks=[hook(after_epoch=lambda _: states.append(copy.deepcopy(model.state_dict())))],
        **options,
    )
    assert len(history.loss) == epochs and history.best_epoch == 2
    assert_equal(model.state_dict(), states[2])


def test_a_hook_can_stop_training():
    stop = hook(after_step=lambda state: setattr(state, "stop", state.step == 6))
    assert len(tds.fit(small_mlp(), batches_of(), epochs=9, hooks=[stop]).loss) == 2


def test_a_field_that_state_lacks_cannot_be_set():
    typo = hook(after_step=lambda state: setattr(state, "should_stop", True))
    with pytest.raises(AttributeError, match="should_stop"):
        tds.fit(small_mlp(), batches_of(), epochs=1, hooks=[typo])


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 0},
        {"max_grad_norm": -1},
        {"autocast": True},
        {"patience": 2},
        {"monitor": "f1"},
    ],
)
def test_bad_options_change_nothing(options):
    with unchanged(model := small_mlp()), pytest.raises(ValueError, match=next(iter(options))):
        tds.fit(model, batches_of(), epochs=1, **options)


@pytest.mark.parametrize("method", ["imp", "rigl", "set_", "movement"])
def test_a_method_with_a_schedule_takes_no_checkpoint(method, tmp_path):
    with pytest.raises(ValueError, match="drop checkpoint"):
        getattr(tds.methods, method)(small_mlp(), batches_of(), epochs=1, checkpoint=tmp_path / "a")
