import copy

import pytest
import torch
from support import PretendMps, batches_of, small_cnn
from torch import nn

import torchprune_ds as tds
from torchprune_ds import kernels
from torchprune_ds.kernels.contract import ScoreStep
from torchprune_ds.optim import damping

BATCHES = batches_of((2, 5, 5))


def test_the_damper_levels_the_dominant_directions():
    rotation = torch.linalg.qr(torch.randn(30, 30)).Q
    strengths = torch.tensor([20.0, 8.0] + [1.0] * 28)
    ones = torch.ones(500, 30)
    damping.begin(state := {}, 30, 1.0, ones.device)
    for state["step"] in range(1, 50):
        grad, damp = torch.randn(500, 30) * strengths @ rotation, damping.prepare(state, ones)
        average, rates = torch.zeros(500, 30), ScoreStep(0, 0, 0, 0, 0)
        update = kernels.implementation(ones).update_scores
        update(ones.clone(), grad, average, torch.ones(500), rates, damp)
        damping.finish(state, damp, lambda products: products)
    sizes = (average @ rotation.T).std(0)
    assert sizes.min() > 0.7 and sizes.max() < 1.4


@pytest.mark.parametrize("variant", ["portable", "channels_last", "compiled", "hooked"])
@pytest.mark.parametrize("start", ["random", "dense"])
def test_fit_takes_the_same_steps_on_every_path(variant, start):
    model = tds.double_score(tds.init_weights(small_cnn(), 0), exclude="0.bias", start=start)
    twin = runner = copy.deepcopy(model)
    tds.fit(model, BATCHES, epochs=1)
    if variant == "channels_last":
        twin.to(memory_format=torch.channels_last)
    if variant == "compiled":
        torch.compiler.reset()
        runner = torch.compile(twin, fullgraph=True, backend="aot_eager")
    with tds.use_kernels("portable" if variant == "portable" else "auto"):
        tds.fit(runner, BATCHES, epochs=1, hooks=[tds.Hook()] * (variant == "hooked"))
    torch.testing.assert_close(
        tds.score_parameters(twin), tds.score_parameters(model), rtol=0, atol=2e-5
    )


def test_after_fit_the_scores_get_their_own_gradient_again():
    layer = tds.double_score(nn.Linear(6, 3))
    tds.fit(layer, batches_of(), epochs=1)
    with pytest.raises(TypeError):
        tds.fit(layer, [*batches_of(), None], epochs=1)
    layer.weight.sum().backward()
    assert torch.equal(tds.score_parameters(layer)[0].grad, layer.parametrizations.weight.original)


@pytest.mark.parametrize("lr", [None, 1.5e-3])
def test_noise_does_not_make_the_density_drift(lr):
    layer = tds.double_score(nn.Linear(64, 64, bias=False))
    batches = [(torch.randn(8, 64), torch.randn(8, 64)) for _ in range(500)]
    tds.fit(layer, batches, epochs=1, lr=lr, loss_fn=lambda output, noise: (output * noise).sum())
    assert tds.summary(layer).density == pytest.approx(0.5, abs=0.05)


def test_a_long_fit_leaves_a_dense_start_alone_where_there_is_no_gradient():
    layer = tds.double_score(nn.Linear(6, 3), start="dense")
    before = copy.deepcopy(tds.score_parameters(layer))
    tds.fit(layer, batches_of(), epochs=50, loss_fn=lambda output, _: 0 * output.sum())
    torch.testing.assert_close(tds.score_parameters(layer), before)


def test_the_damper_takes_its_qr_off_mps():
    damping.begin(state := {"step": 2}, 30, 1.0, torch.device("cpu"))
    state["products"] = state["products"].as_subclass(PretendMps)
    basis = damping.prepare(state, torch.ones(5, 30)).basis
    torch.testing.assert_close((basis @ basis.T).as_subclass(torch.Tensor), torch.eye(9))
