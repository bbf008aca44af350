"""Small models of the usual families, and generated ones."""

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torchvision import models

TOKENS = {"input_ids": torch.arange(12).view(2, 6)}


def lively(model):
    """No branch starts at zero and no norm at its default, either of which would hide an error."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() and tensor.squeeze().dim() == 1:
                is_scale = name.endswith(("weight", "var", "gamma", "scale"))
                tensor.copy_(torch.rand_like(tensor) * 0.4 + (0.6 if is_scale else -0.2))
            elif tensor.is_floating_point() and tensor.dim() > 1 and not tensor.any():
                tensor.normal_(std=0.1)
    return model.eval()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            layers = nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()
            return nn.Sequential(*layers)

        self.down = nn.ModuleList([block(3, 16), block(16, 24), block(24, 32)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(32, 20, 2, 2), nn.Upsample(scale_factor=2)])
        self.merge, self.head = nn.ModuleList([block(44, 24), block(40, 16)]), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


def from_timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


def from_transformers(name, **settings):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 20}
    tokens = {"bos_token_id": 0, "eos_token_id": None, "pad_token_id": 19}
    return kind(kind.config_class(**sizes | tokens | settings, initializer_range=0.3))


def mobilenet():
    setting = models.mobilenetv3.InvertedResidualConfig
    blocks = [
        setting(16, 3, 16, 16, True, "RE", 2, 1, 1),
        setting(16, 5, 48, 16, True, "HS", 1, 1, 1),
    ]
    return models.MobileNetV3(blocks, 32, num_classes=5)


def resnet():
    model = models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1], groups=4, width_per_group=4)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 5)
    return model


VISION = {
    "resnext": resnet,
    "mobilenet": mobilenet,
    "densenet": lambda: models.DenseNet(8, (2, 2), 16, num_classes=5),
    "convnext": lambda: from_timm("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "unet": UNet,
    "vit": lambda: from_timm("vit_tiny_patch16_224", depth=2, img_size=32, embed_dim=24),
}
LANGUAGE = {
    "bert": lambda: from_transformers("BertForMaskedLM", intermediate_size=48),
    "gpt2": lambda: from_transformers("GPT2LMHeadModel"),
    "llama": lambda: from_transformers(
        "LlamaForCausalLM", intermediate_size=48, num_key_value_heads=4
    ),
}


def family(name):
    """A model, and a batch for it."""
    return lively((VISION | LANGUAGE)[name]()), torch.randn(
        2, 3, 32, 32
    ) if name in VISION else TOKENS


class Joined(nn.ModuleList):
    def __init__(self, how, *branches):
        super().__init__(branches)
        self.how = how

    def forward(self, x):
        return self.how(*(branch(x) for branch in self))


def gated(x):
    gate, value = x.chunk(2, 1)
    return gate.sigmoid() * value


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


@st.composite
def networks(draw):
    """Convolutions among couplings, and among operations that need every channel."""

    def convolution(inputs, outputs, groups=1):
        kind, side = (
            draw(st.sampled_from([nn.Conv2d, nn.ConvTranspose2d])),
            draw(st.sampled_from([1, 3])),
        )
        return kind(
            inputs, outputs, side, padding=side // 2, groups=groups, bias=draw(st.booleans())
        )

    def block(width):
        other, same = draw(st.sampled_from([4, 8, 12])), nn.Identity()
        choices = {
            "plain": lambda: (convolution(width, other), other),
            "norm": lambda: (draw(st.sampled_from([nn.BatchNorm2d, nn.PReLU]))(width), width),
            "group norm": lambda: (nn.GroupNorm(width // 2, width), width),
            "grouped": lambda: (
                convolution(width, 2 * width, draw(st.sampled_from([2, width]))),
                2 * width,
            ),
            "sum": lambda: (Joined(torch.add, same, convolution(width, width)), width),
            "joined": lambda: (
                Joined(lambda *xs: torch.cat(xs, 1), same, convolution(width, other), same),
                2 * width + other,
            ),
            "excited": lambda: (
                Joined(
                    torch.mul,
                    same,
                    nn.Sequential(nn.AdaptiveAvgPool2d(1), convolution(width, width), nn.Sigmoid()),
                ),
                width,
            ),
            "gated": lambda: (Joined(gated, convolution(width, 2 * other)), other),
            "shuffled": lambda: (Joined(shuffled, same), width),
            "mixed": lambda: (
                draw(st.sampled_from([nn.Softmax(1), nn.LocalResponseNorm(3, 5.0)])),
                width,
            ),
            "centred": lambda: (Joined(lambda x: x - x.mean(1, keepdim=True), same), width),
            "sliced": lambda: (Joined(lambda x: torch.cat([x[:, 2:], x[:, :2]], 1), same), width),
        }
        return choices[draw(st.sampled_from(sorted(choices)))]()

    layers, width = [convolution(3, 8)], 8
    for _ in range(draw(st.integers(1, 4))):
        layer, width = block(width)
        layers += [layer, nn.Tanh()]
    head = nn.Flatten(), nn.Linear(9 * width, 12), nn.Sigmoid(), nn.Linear(12, 2)
    return lively(nn.Sequential(*layers, *head))
