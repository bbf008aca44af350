"""Models that another library has offloaded, quantised or built from experts."""

import copy

import pytest
import torch
from support import assert_equal, masked_by_hand, small_mlp, train, unchanged
from torch import nn

import torchprune_ds as tds

X = torch.linspace(-2, 2, 24).view(4, 6)


@pytest.mark.parametrize("kind", ["double_score", "amount", "edge_popup", "ticket"])
@pytest.mark.parametrize("buffers", [False, True])
def test_a_masked_model_can_be_offloaded(kind, buffers, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = tds.init_weights(small_mlp(), 0)
    mask = tds.edge_popup if kind == "edge_popup" else tds.double_score
    train(mask(model, **({"amount": 0.6} if kind == "amount" else {})))
    if kind == "ticket":
        tds.save_ticket(model, tmp_path / "ticket")
        model = tds.load_ticket(small_mlp(), tmp_path / "ticket")
    expected = model(X)
    accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=buffers)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_equal([model(X), model(X)], [expected] * 2)
    with pytest.raises(ValueError, match="offloaded"):
        tds.remove(model)


@pytest.mark.parametrize("preloaded", [None, ["Sequential"]])
@pytest.mark.parametrize(
    "mask",
    [
        tds.double_score,
        tds.edge_popup,
        lambda model: tds.apply_masks(model, {"0.bias": torch.ones(9)}),
    ],
)
def test_an_offloaded_model_is_refused(mask, preloaded):
    accelerate, model = pytest.importorskip("accelerate"), small_mlp()
    expected = model(X)
    accelerate.cpu_offload(model, torch.device("cpu"), preload_module_classes=preloaded)
    with pytest.raises(ValueError, match="offloaded"):
        mask(model)
    assert_equal(model(X), expected)


def by_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def by_bitsandbytes(model, name):
    model[2] = getattr(pytest.importorskip("bitsandbytes.nn"), name)(9, 3)


@pytest.mark.parametrize(
    "quantise",
    [
        by_torchao,
        lambda model: by_bitsandbytes(model, "Linear4bit"),
        lambda model: by_bitsandbytes(model, "Linear8bitLt"),
        lambda model: model[2].to(torch.float8_e4m3fn),
    ],
)
def test_quantised_weights_are_refused(quantise):
    model = small_mlp()
    quantise(model)
    with pytest.raises(TypeError, match="weight is quantised"):
        tds.double_score(model)
    assert not any(hasattr(layer, "parametrizations") for layer in model)


def test_a_sparse_weight_is_refused():
    layer = nn.Linear(6, 3)
    layer.weight = nn.Parameter(layer.weight.detach().to_sparse())
    with unchanged(layer), pytest.raises(TypeError, match="dense"):
        tds.double_score(layer)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss", "llama4_text"])
def test_experts_are_masked_and_their_router_is_not(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    if family == "qwen2_moe":
        sizes |= {"num_experts": 3, "moe_intermediate_size": 12}
    else:
        sizes |= {"num_local_experts": 3}
    config = transformers.AutoConfig.for_model(family, vocab_size=20, pad_token_id=0, **sizes)
    plain = tds.init_weights(transformers.AutoModel.from_config(config).eval(), 0)
    model, tokens = tds.double_score(copy.deepcopy(plain)), torch.arange(1, 9)[None]
    masks = tds.masks(model)
    experts = {name: p for name, p in plain.named_parameters() if ".experts." in name}
    assert len(experts) >= 2 and experts.keys() <= masks.keys()
    assert not [name for name in masks if ".gate." in name or ".router." in name]
    for name, weight in experts.items():
        # The scale of the weights gives away how many inputs each output was taken to have.
        inputs = 12 if "down_proj" in name else 8
        assert weight.abs().max().item() == pytest.approx(2 / inputs**0.5, rel=0.1)
    output = model(tokens).last_hidden_state
    torch.testing.assert_close(output, masked_by_hand(plain, masks)(tokens).last_hidden_state)
    output.square()[..., 0].sum().backward()
    assert all(scores.grad.any() for scores in tds.score_parameters(model) if scores.dim() == 3)


def test_peft_cannot_merge_into_a_masked_weight():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="0", init_lora_weights=False)
    model = peft.get_peft_model(tds.double_score(small_mlp()), config)
    expected = model(X)
    with pytest.raises(RuntimeError, match="torchprune_ds.remove"):
        model.merge_and_unload()
    assert_equal(model(X), expected)
    torch.testing.assert_close(tds.remove(model).merge_and_unload()(X), expected)
