"""The models that are timed, each with batches that it can learn from."""

import torch
import torchvision
from torch import nn

import torchprune_ds as tds
from torchprune_ds.experiments import load_images, mlp
from torchprune_ds.experiments.data import Preprocessing


class Rows(nn.Module):
    """Reads an image as a sequence of rows."""

    def __init__(self, body, width, embed):
        super().__init__()
        self.embed = nn.Linear(28, width) if embed else nn.Identity()
        self.body, self.head = body, nn.Linear(width, 10)

    def forward(self, images):
        output = self.body(self.embed(images[:, 0]))
        return self.head((output[0] if isinstance(output, tuple) else output).mean(1))


class Residual(nn.Linear):
    def forward(self, x):
        return x + 0.05 * super().forward(x.relu())


def transformer():
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True, norm_first=True)
    return Rows(nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), 256, embed=True)


class Gpt2(nn.Module):
    """Predicts the class from the pixels, read as 784 tokens."""

    def __init__(self):
        import transformers

        super().__init__()
        self.body = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))

    def forward(self, images):
        return self.body((images.flatten(1) * 50 + 100).long()).logits[:, -1]


# Name: how to build it, batch size, image side, channels.
WORKLOADS = {
    "mlp-256": (lambda: mlp(784, 256, 256, 10), 128, 28, 1),
    "mlp-2048": (lambda: mlp(784, 2048, 2048, 10), 128, 28, 1),
    "resnet18": (lambda: torchvision.models.resnet18(num_classes=10), 32, 32, 3),
    "transformer": (transformer, 32, 28, 1),
    "lstm": (lambda: Rows(nn.LSTM(28, 256, 2, batch_first=True), 256, embed=False), 32, 28, 1),
    "tiny-tensors": (lambda: mlp(784, 32).extend(Residual(32, 32) for _ in range(150)), 128, 28, 1),
}
GPU_WORKLOADS = {
    "resnet50": (lambda: torchvision.models.resnet50(num_classes=10), 128, 224, 3),
    "gpt2": (Gpt2, 8, 28, 1),
}
# Steps taken between the early and the late measurement.
LATE = {"mlp-256": 3000, "mlp-2048": 200, "lstm": 200, "tiny-tensors": 200}
VARIANTS = {
    "dense": lambda model: model,
    "double_score": tds.double_score,
    "normal weights": lambda model: tds.double_score(
        tds.init_weights(model, 0, distribution="kaiming_normal")
    ),
    "global amount": lambda model: tds.double_score(model, amount=0.5),
}


def workload(name, device="cpu"):
    """A function that builds the model, and batches of the bundled FashionMNIST sample."""
    build, batch_size, side, channels = (WORKLOADS | GPU_WORKLOADS)[name]
    pixels, labels = load_images(size=side, channels=channels).train
    count = 32 * batch_size if side < 100 else 4 * batch_size
    inputs = Preprocessing.fitted_to(pixels[:count])(pixels[:count]).to(device)
    batches = list(
        zip(inputs.split(batch_size), labels[:count].to(device).split(batch_size), strict=True)
    )

    def fresh():
        torch.manual_seed(0)
        return tds.init_weights(build(), 0).to(device)

    return fresh, batches
