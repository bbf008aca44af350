"""What a gradient means inside ``fit``, and what a bad step leaves behind."""

import copy

import pytest
import torch
from support import assert_equal, batches_of, small_cnn, small_mlp, train, unchanged
from torch import nn

import torchprune_ds as tds
from torchprune_ds.experiments import mlp

IMAGES = batches_of((2, 5, 5))


def test_a_hook_sees_the_gradient_of_the_scores():
    layer, ((x, y),), seen = tds.double_score(nn.Linear(6, 3)), batches_of(count=1), []
    masked = layer.weight.detach().clone().requires_grad_()
    nn.functional.cross_entropy(x @ masked.T + layer.bias.detach(), y).backward()

    class Look(tds.Hook):
        def after_backward(self, state):
            seen.append(tds.score_parameters(layer)[0].grad.clone())

    tds.fit(layer, [(x, y)], epochs=1, loss_fn=nn.functional.cross_entropy, hooks=[Look()])
    torch.testing.assert_close(seen, [masked.grad * layer.parametrizations.weight.original])


def test_a_copy_made_during_fit_trains_as_any_other():
    copies = []

    class Keep(tds.Hook):
        def after_epoch(self, state):
            copies.append(copy.deepcopy(state.model))

    model = tds.double_score(tds.init_weights(small_mlp(), 0))
    tds.fit(model, batches_of(), epochs=1, hooks=[Keep()])
    assert_equal(tds.score_parameters(train(copies[0])), tds.score_parameters(train(model)))


@pytest.mark.parametrize("distribution", ["signed_constant", "kaiming_normal"])
def test_a_penalty_on_the_scores_thins_the_mask_whatever_the_sign_of_a_weight(distribution):
    model = tds.double_score(tds.init_weights(mlp(6, 128, 128, 3), 0, distribution=distribution))

    def loss(output, target):
        penalty = sum(scores.abs().sum() for scores in tds.score_parameters(model))
        return nn.functional.cross_entropy(output, target) + 1e-3 * penalty

    tds.fit(model, batches_of(count=30, size=64), epochs=5, loss_fn=loss)
    weight = model[3].parametrizations.weight.original
    mask = tds.masks(model)["3.weight"].float()
    assert mask[weight > 0].mean() < 0.15 and mask[weight < 0].mean() < 0.15


def with_input(value):
    x, y = IMAGES[0]
    return {"batches": [(x.index_fill(0, torch.tensor([3]), value), y)]}


BAD_STEPS = {
    "NaN input": (with_input(torch.nan), "loss is NaN"),
    "huge input": (with_input(1e30), "NaN or infinite"),
    "NaN gradient": ({"loss_fn": lambda output, _: (0 * output).sqrt().sum()}, "gradient is NaN"),
    "huge gradient": ({"loss_fn": lambda output, _: 1e25 * output[:, 0].sum()}, "too large"),
    "failing loss": ({"loss_fn": lambda output, _: output @ output}, "cannot be multiplied"),
}


@pytest.mark.parametrize("name", BAD_STEPS)
@pytest.mark.parametrize("options", [{}, {"amount": 0.5, "train_weights": True}])
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))],
)
def test_a_bad_step_is_an_error_and_leaves_the_model_as_it_was(name, options, device):
    model, (bad, message) = tds.double_score(small_cnn().to(device), **options), BAD_STEPS[name]
    tds.fit(model, IMAGES, epochs=1)
    with unchanged(model), pytest.raises(RuntimeError, match=message):
        tds.fit(model, **({"batches": IMAGES} | bad), epochs=1)
    assert tds.fit(model, IMAGES, epochs=1).loss[0] < 3


def test_a_hook_may_repair_a_gradient():
    class Repair(tds.Hook):
        def after_backward(self, state):
            for scores in tds.score_parameters(state.model):
                scores.grad.nan_to_num_(0, 0, 0)

    model, (bad, _) = tds.double_score(small_cnn()), BAD_STEPS["NaN gradient"]
    tds.fit(model, IMAGES, epochs=1, hooks=[Repair()], **bad)
    assert all(scores.isfinite().all() for scores in tds.score_parameters(model))


@pytest.mark.parametrize("whole_model", [False, True])
def test_a_part_in_eval_mode_stays_so_unless_the_whole_model_is(whole_model):
    model = tds.double_score(small_cnn())
    (model if whole_model else model[1]).eval()
    tds.fit(model, IMAGES, epochs=2, validation=IMAGES)
    assert int(model[1].num_batches_tracked) == (8 if whole_model else 0)
    assert not model[1].training and model.training != whole_model
