"""The rest of PyTorch, each with and without a global amount."""

import copy
import io
import pickle

import pytest
import torch
from support import (
    assert_equal,
    batches_of,
    masked_by_hand,
    methods_of,
    small_cnn,
    small_mlp,
    train,
)
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchprune_ds as tds

X = torch.linspace(-2, 2, 24).view(4, 6)


@pytest.fixture(params=[None, 0.6])
def amount(request):
    return request.param


@pytest.fixture
def model(amount):
    return tds.double_score(small_mlp(), amount=amount)


def score_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [scores.grad.clone() for scores in tds.score_parameters(model)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(model, duplicate):
    expected = model(X)
    twin = duplicate(model)
    assert_equal(twin(X), expected)
    train(twin)
    with parametrize.cached():
        assert_equal(model(X), expected)
        assert not torch.equal(twin(X), expected)
    prune.remove(twin[0], "weight")
    tds.remove(twin)
    assert_equal(model(X), expected)


def test_a_read_without_gradients_does_not_poison_the_cache(model):
    expected = score_gradients(model, model(X).sum())
    with parametrize.cached():
        with torch.inference_mode():
            model(X)
        with torch.no_grad():
            model(X)
        assert_equal(score_gradients(model, model(X).sum()), expected)


def test_training_resumes_exactly_from_a_state_dict(model, amount):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train(model, optimizer)
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    resumed = tds.double_score(small_mlp(), amount=amount)
    resumed_optimizer = torch.optim.Adam(resumed.parameters())
    for owner, state in zip([resumed, resumed_optimizer], torch.load(file), strict=True):
        owner.load_state_dict(state)
    assert_equal(
        train(resumed, resumed_optimizer).state_dict(), train(model, optimizer).state_dict()
    )


def test_a_plain_checkpoint_loads_under_the_masks(model):
    plain = small_mlp()
    assert not model.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    assert_equal(model(X), masked_by_hand(plain, tds.masks(model))(X))


def test_fused_steps_and_vector_to_parameters_are_seen(model):
    train(model, torch.optim.Adam(model.parameters(), 0.01, fused=True))
    assert_equal(model[0].weight != 0, tds.masks(model)["0.weight"])
    scores = tds.score_parameters(model)
    nn.utils.vector_to_parameters(torch.arange(93.0) * (torch.arange(93) >= 54), scores)
    assert not model[0].weight.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_scores_stay_float32_through_casts(model, dtype):
    masks, scores = tds.masks(model), copy.deepcopy(tds.score_parameters(model))
    expected = score_gradients(model, model(X).sum())
    model.to(dtype)
    assert_equal((tds.masks(model), tds.score_parameters(model)), (masks, scores))
    output = model(X.to(dtype))
    assert output.dtype == dtype
    torch.testing.assert_close(score_gradients(model, output.sum()), expected, rtol=0.05, atol=0.02)


def test_autocast(model):
    expected = score_gradients(model, model(X).sum())
    with torch.autocast("cpu", torch.bfloat16):
        output = model(X)
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(score_gradients(model, output.sum()), expected, rtol=0.05, atol=0.02)


def test_channels_last(amount):
    model, x = tds.double_score(small_cnn(), amount=amount), torch.randn(3, 2, 5, 5)
    last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    assert last[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert_equal(tds.masks(last), tds.masks(model))
    gradients = (score_gradients(m, m(x).square().sum()) for m in (last, model))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_construction_on_the_meta_device(model, amount):
    with torch.device("meta"):
        empty = tds.double_score(small_mlp(), amount=amount)
        assert empty(torch.ones(2, 6)).shape == (2, 3)
    assigned = copy.deepcopy(empty)
    assigned.load_state_dict(model.state_dict(), assign=True)
    assert_equal(assigned(X), model(X))
    tds.init_weights(empty.to_empty(device="cpu"), 0)
    for method in methods_of(empty):
        method.reset_parameters()
    assert 0.3 < tds.summary(train(empty)).density < 0.7


def test_gradient_accumulation(model):
    whole = score_gradients(model, model(X).sum())
    model.zero_grad()
    for part in X.split(1):
        model(part).sum().backward()
    torch.testing.assert_close([s.grad for s in tds.score_parameters(model)], whole)


def test_two_forward_passes_before_one_backward(amount):
    model = tds.double_score(small_mlp(), amount=amount, train_weights=True)
    twice = score_gradients(model, model(X).sum() + model(X).sum())
    torch.testing.assert_close(twice, score_gradients(model, 2 * model(X).sum()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, reentrant):
    hidden = X.clone().requires_grad_()
    for layer in model:
        hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
    assert_equal(score_gradients(model, hidden.sum()), score_gradients(model, model(X).sum()))


def test_a_checkpoint_can_be_recomputed_under_a_dispatch_mode():
    model = tds.double_score(small_mlp())
    loss = checkpoint(model, X, use_reentrant=False).sum()
    with FlopCounterMode(display=False):
        gradients = score_gradients(model, loss)
    assert_equal(gradients, score_gradients(model, model(X).sum()))


def test_weights_stay_frozen_under_torch_func(model):
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    weights = {name: p for name, p in parameters.items() if name.endswith("original")}

    def loss(weights):
        return torch.func.functional_call(model, weights, X).sum()

    def batched_loss(weights):
        return torch.func.vmap(loss)({name: w[None] for name, w in weights.items()}).sum()

    assert not torch.func.jvp(loss, (weights,), (weights,))[1].any()
    assert not any(grad.any() for grad in torch.func.grad(batched_loss)(weights).values())


def test_torch_func(model):
    scores = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}

    def loss(scores, x):
        return torch.func.functional_call(model, scores, x).sum()

    per_example = torch.func.vmap(torch.func.grad(loss), (None, 0))(scores, X)
    gradients = score_gradients(model, model(X[1]).sum())
    torch.testing.assert_close([g[1] for g in per_example.values()], gradients)
    tangents = {name: torch.randn_like(s) for name, s in scores.items()}
    slope = torch.func.jvp(lambda s: loss(s, X[1]), (scores,), (tangents,))[1]
    torch.testing.assert_close(
        slope, sum((g * t).sum() for g, t in zip(gradients, tangents.values(), strict=True))
    )
    plain = tds.remove(copy.deepcopy(model))
    torch.testing.assert_close(torch.func.jacfwd(model)(X[0]), torch.func.jacrev(plain)(X[0]))


def test_an_ensemble_under_vmap(amount):
    models = [tds.double_score(small_mlp(), amount=amount) for _ in range(2)]
    run = torch.vmap(lambda state: torch.func.functional_call(models[0], state, X))
    if amount is None:
        expected = torch.stack([model(X) for model in models])
        torch.testing.assert_close(run(torch.func.stack_module_state(models)), expected)
    else:
        with pytest.raises(RuntimeError, match="without an amount"):
            run(torch.func.stack_module_state(models))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_without_a_graph_break(model, backend):
    torch.compiler.reset()
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for trained in (eager, compiled):
        train(trained, torch.optim.SGD(trained.parameters(), 0.1), epochs=2)
    torch.testing.assert_close(tds.score_parameters(compiled), tds.score_parameters(eager))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = batches_of()[0][0]
        torch.testing.assert_close(compiled(x), eager(x))
    assert_equal(tds.masks(compiled), tds.masks(eager))


def test_two_compiled_passes_through_a_checkpoint_before_one_backward(amount):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x, use_reentrant=False)
            return x

    torch.compiler.reset()
    model = tds.double_score(Recomputing(*small_mlp()), amount=amount)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        compiled(X)
    twice = score_gradients(model, compiled(X).sum() + compiled(X).sum())
    torch.testing.assert_close(twice, score_gradients(model, 2 * model(X).sum()))


def test_a_compiled_transform(model):
    torch.compiler.reset()
    scores = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    gradient = torch.func.grad(lambda scores: torch.func.functional_call(model, scores, X).sum())
    found = torch.compile(gradient, backend="aot_eager")(scores)
    torch.testing.assert_close(list(found.values()), score_gradients(model, model(X).sum()))


def test_compiled_attention_trains_weights_too():
    torch.compiler.reset()
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0)
    tds.double_score(layer, amount=0.5, train_weights=True)
    gradients = (
        torch.autograd.grad(run(X).square().sum(), list(layer.parameters()))
        for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    )
    torch.testing.assert_close(*gradients)


def test_a_compiled_model_keeps_the_count_after_an_edit_and_splits_it_anew_when_read():
    torch.compiler.reset()
    model = tds.double_score(small_mlp(), amount=60)
    weights = torch.compile(
        lambda: [t for i in (0, 2) for t in (model[i].weight, model[i].bias)], backend="aot_eager"
    )
    weights()
    for scores in tds.score_parameters(model):
        scores.data.uniform_(0, torch.rand(()).item())
    assert sum(int(weight.count_nonzero()) for weight in weights()) == 33
    masks = tds.masks(model)
    assert_equal([weight != 0 for weight in weights()], list(masks.values()))


def test_export_and_onnx_after_removal(model):
    runtime = pytest.importorskip("onnxruntime")
    expected = model.eval()(X)
    tds.remove(model)
    assert_equal(torch.export.export(model, (X,)).module()(X), expected)
    program = torch.onnx.export(model, (X,), dynamo=True, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    (output,) = session.run(None, {session.get_inputs()[0].name: X.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), expected)


def test_a_trace_records_the_masking_and_not_an_empty_tensor():
    model = tds.double_score(small_mlp())
    traced = torch.fx.experimental.proxy_tensor.make_fx(model)(X)
    torch.testing.assert_close(traced(-X), model(-X))


def test_a_trace_of_the_backward_pass_alone_records_it_too(model):
    scores, output = tds.score_parameters(model), model(X)

    def backward(slope):
        return torch.autograd.grad(output, scores, slope, retain_graph=True)

    traced = torch.fx.experimental.proxy_tensor.make_fx(backward)(torch.ones(4, 3))
    slopes = torch.randn(2, 4, 3)
    torch.testing.assert_close(traced(slopes[1]), backward(slopes[1]))
    batched = torch.autograd.grad(output, scores, slopes, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close([grads[1] for grads in batched], backward(slopes[1]))


def test_no_key_looks_like_one_of_torchs_masks(model):
    assert not [key for key in model.state_dict() if key.endswith(("_mask", "_orig"))]
    assert all(buffer.dim() == 0 for buffer in model.buffers())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripting_names_the_way_out(model):
    with pytest.raises(RuntimeError, match="remove"):
        torch.jit.script(model)
