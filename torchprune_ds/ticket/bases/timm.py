"""Models of the timm library."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...model.fingerprints import PRECISIONS
from ..file import Base, TicketError, dtype_name

WEIGHTS = "model.safetensors"
# Through arguments with these words in them, ``create_model`` opens files or addresses.
UNSAFE = ("pretrained", "checkpoint", "cache_dir")


def describe(model: Any) -> Base | None:
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or "architecture" not in config:
        return None
    import timm

    # Older releases of timm do not remember a model's arguments.
    arguments = getattr(timm.models, "get_model_args", lambda _: {"num_classes": model.num_classes})
    try:
        dtype = dtype_name(next(model.parameters()).dtype)
        settings = json.dumps(arguments(model) | {"dtype": dtype})
    except (TypeError, AttributeError):  # Such as a class for an argument, or no classifier.
        return None
    folder = config.get("file") if config.get("source") == "local-dir" else None
    return Base(
        library="timm",
        architecture=".".join(filter(None, [config["architecture"], config.get("tag")])),
        name=os.path.abspath(folder) if folder else config.get("hf_hub_id"),
        revision=None,
        settings=settings,
    )


def build(base: Base, **options: Any) -> nn.Module:
    import huggingface_hub
    import timm

    settings = json.loads(base.settings)
    if not timm.is_model(base.architecture) or ":" in base.architecture:
        raise TicketError(f"{base.architecture!r} is not a model of timm")
    if unsafe := [key for key in settings if any(word in key for word in UNSAFE)]:
        raise TicketError(f"a ticket may not set timm's {unsafe[0]!r}")
    precision = settings.pop("dtype", None)
    dtype = options.pop("dtype", getattr(torch, precision) if precision in PRECISIONS else None)
    if base.name is not None:
        file = str(Path(base.name, WEIGHTS))
        if not Path(base.name).is_dir():
            file = huggingface_hub.hf_hub_download(base.name, WEIGHTS, revision=base.revision)
        overlay = {"file": file, "custom_load": False}
        settings |= {"pretrained": True, "pretrained_cfg_overlay": overlay}
    model = timm.create_model(base.architecture, **settings | options)
    if base.name is not None:
        # So that a ticket saved from this model names the same base.
        source = {"source": "local-dir", "file": base.name} if Path(base.name).is_dir() else {}
        model.pretrained_cfg.update({"hf_hub_id": base.name} | source)  # type: ignore[union-attr, operator]
    return model.to(dtype)
