"""The networks that the command line and the studies use."""

import contextlib
import difflib
import itertools
import re

import torch
from torch import nn

DEFAULT_MODEL = "mlp-256-256"
MAX_PARAMETERS = 1_000_000_000
MAX_LAYERS = 1000
CONV_WIDTHS = {"conv2": [64], "conv4": [64, 128], "conv6": [64, 128, 256]}


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers between `widths`, from inputs to outputs, with ReLUs between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def conv_net(channels: int, size: int, widths: list[int], classes: int) -> nn.Sequential:
    """Frankle and Carbin's Conv-2/4/6: pairs of convolutions with pooling, then 256-256."""
    if size < 2 ** len(widths):
        raise ValueError(f"this network needs images of at least {2 ** len(widths)} px")
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([channels, *widths]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    features = widths[-1] * (size >> len(widths)) ** 2
    return nn.Sequential(*layers, *mlp(features, 256, 256, classes))


def needs_colour(name: str) -> bool:
    return not name.startswith("mlp") and name not in CONV_WIDTHS


def build_model(name: str, channels: int, size: int, classes: int) -> nn.Module:
    """``mlp-W1-W2...`` by hidden widths, ``conv2``, ``conv4``, ``conv6``, or a torchvision name."""
    with torch.device("meta"):
        count = sum(p.numel() for p in _build(name, channels, size, classes).parameters())
    if count > MAX_PARAMETERS:
        raise ValueError(f"{name} has {count:,} parameters, over the limit of {MAX_PARAMETERS:,}")
    return _build(name, channels, size, classes)


def _build(name: str, channels: int, size: int, classes: int) -> nn.Module:
    if name in CONV_WIDTHS:
        return conv_net(channels, size, CONV_WIDTHS[name], classes)
    if name.startswith("mlp"):
        if not re.fullmatch(rf"mlp(-[1-9]\d{{0,8}}){{0,{MAX_LAYERS}}}", name):
            raise ValueError(
                f"write an MLP by its hidden widths, as in {DEFAULT_MODEL}, not {name!r}"
            )
        return mlp(channels * size * size, *map(int, name.split("-")[1:]), classes)
    from torchvision import models

    known = models.list_models(models)
    if name not in known:
        near = difflib.get_close_matches(name, [*known, *CONV_WIDTHS, DEFAULT_MODEL], cutoff=0)
        raise ValueError(f"unknown model {name!r}; near names: {', '.join(near)}")
    options: dict[str, int] = {"image_size": size} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    # RegNet computes its widths with tensors, which must hold values.
    with torch.device("cpu") if name.startswith("regnet") else contextlib.nullcontext():
        return models.get_model(name, weights=None, num_classes=classes, **options)
