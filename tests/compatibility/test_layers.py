"""Layers and whole models, through the check that users get."""

import copy
import pickle

import pytest
import torch
from support import assert_equal, masked_by_hand, tiny_gpt2, unchanged
from torch import nn
from torch.nn.utils import parametrizations

import torchprune_ds as tds
from torchprune_ds import kernels
from torchprune_ds.testing import check_module


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 4))
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.gain * x @ self.table


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


ROWS, SEQUENCE = [(3, 4)], (2, 3, 4)
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 5), ROWS),
    "Bilinear": (lambda: nn.Bilinear(4, 4, 2), ROWS * 2),
    "Conv1d": (lambda: nn.Conv1d(2, 4, 3, groups=2), [(1, 2, 5)]),
    "Conv2d": (lambda: nn.Conv2d(2, 3, 3), [(1, 2, 5, 5)]),
    "Conv3d": (lambda: nn.Conv3d(2, 3, 2), [(1, 2, 3, 3, 3)]),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(2, 3, 3, 2), [(1, 2, 5)]),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(2, 3, 3), [(1, 2, 5, 5)]),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(2, 3, 2), [(1, 2, 3, 3, 3)]),
    "attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), [SEQUENCE] * 3),
    "cross attention": (
        lambda: nn.MultiheadAttention(4, 2, kdim=3, vdim=3),
        [SEQUENCE, (2, 3, 3), (2, 3, 3)],
    ),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), [SEQUENCE]),
    "Transformer": (lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True), [SEQUENCE] * 2),
    "RNN": (lambda: nn.RNN(4, 3), [SEQUENCE]),
    "GRU": (lambda: nn.GRU(4, 3, bidirectional=True), [SEQUENCE]),
    "LSTM": (lambda: nn.LSTM(4, 3, 2, proj_size=2), [SEQUENCE]),
    "LSTMCell": (lambda: nn.LSTMCell(4, 3), ROWS),
    "tied": (tied, ROWS),
    "shared": (lambda: nn.Sequential(*[nn.Linear(4, 4), nn.Tanh()] * 2), ROWS),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Linear(4, 3)), ROWS),
    "spectral_norm": (lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), ROWS),
    "orthogonal": (lambda: parametrizations.orthogonal(nn.Linear(4, 4)), ROWS),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    build, shapes = LAYERS[name]
    layer = build()
    with unchanged(layer):
        check_module(layer, *map(torch.randn, shapes), max_examples=4)


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding(sparse):
    check_module(nn.Embedding(9, 4, sparse=sparse), torch.tensor([1, 5, 1]), include=nn.Embedding)


def test_an_embedding_that_rewrites_its_weight_is_refused():
    with pytest.raises(ValueError, match="max_norm"):
        tds.double_score(nn.Embedding(3, 3, max_norm=1), include="weight")


def test_custom_parameters():
    check_module(Custom(), torch.randn(3, 4), include=["table", "gain"])


class Bypassing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.aliases = [self.weight]

    def forward(self, x):
        return x @ self.aliases[0].T + self.bias


class Caching(nn.Linear):
    cache = None

    def forward(self, x):
        if self.cache is None:
            self.cache = self.weight.T
        return x @ self.cache + self.bias


class PartlyBypassing(Bypassing):
    def forward(self, x):
        return super().forward(x) + x @ self.weight


@pytest.mark.parametrize("layer", [Bypassing, lambda: Caching(4, 4), PartlyBypassing])
def test_the_check_catches_a_layer_that_bypasses_or_caches_its_weight(layer):
    with pytest.raises(AssertionError, match="bypasses"):
        check_module(layer(), torch.randn(3, 4))


@pytest.mark.parametrize("name", ["GRU", "attention"])
def test_each_weight_is_masked_once_a_forward(name, monkeypatch):
    build, shapes = LAYERS[name]
    layer, calls, select = tds.double_score(build()).eval(), [], kernels.select
    count = len(tds.masks(layer))
    monkeypatch.setattr(kernels, "select", lambda *args: calls.append(1) or select(*args))
    layer(*[torch.randn(shapes[0])] * len(shapes))
    assert len(calls) == count


def test_a_used_lstm_can_be_copied_cast_and_trained():
    plain, x = nn.LSTM(4, 3), torch.randn(SEQUENCE)
    lstm = tds.double_score(copy.deepcopy(plain))
    lstm(x)[0].sum().backward()
    for twin in (copy.deepcopy(lstm), pickle.loads(pickle.dumps(lstm))):
        for scores in tds.score_parameters(twin):
            scores.data.uniform_(0, 0.06)
        expected = masked_by_hand(plain, tds.masks(twin)).double()(x.double())
        torch.testing.assert_close(twin.double()(x.double()), expected)
        tds.remove(twin)(x.double())[0].sum().backward()
        assert all(p.grad is not None for p in twin.parameters())


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_torchvision(name):
    import torchvision

    check_module(torchvision.models.get_model(name), torch.randn(1, 3, 32, 32), max_examples=2)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "test_nfnet"])
def test_timm(name):
    model = pytest.importorskip("timm").create_model(name)
    check_module(model, torch.randn(1, 3, 160, 160), max_examples=2)


def test_hugging_face():
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(20, (2, 5))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    for model in (
        tiny_gpt2(),
        transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=8)),
        transformers.LlamaModel(transformers.LlamaConfig(**sizes, intermediate_size=8)),
    ):
        check_module(model, tokens, max_examples=2)


@pytest.mark.parametrize("amount", [None, 0.5])
def test_save_pretrained_bakes_the_state_that_it_is_given(amount, tmp_path):
    model, other = (tds.double_score(tiny_gpt2(), amount=amount) for _ in range(2))
    with unchanged(model):
        model.save_pretrained(tmp_path, state_dict=other.state_dict())
    tokens = torch.tensor([[3, 4]])
    reloaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(tokens).logits, other(tokens).logits)


def test_gpt2_masks_conv1d_skips_its_tied_head_and_generates():
    plain = tiny_gpt2()
    model = tds.double_score(copy.deepcopy(plain))
    masks = tds.masks(model)
    assert len(masks) == 8 and all(".c_" in name for name in masks)
    assert model.lm_head.weight is model.transformer.wte.weight
    prompt, options = torch.tensor([[3, 4]]), {"max_new_tokens": 4, "pad_token_id": 0}
    assert_equal(
        model.generate(prompt, **options), masked_by_hand(plain, masks).generate(prompt, **options)
    )
