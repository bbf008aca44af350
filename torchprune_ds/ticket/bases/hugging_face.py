"""Models of the transformers library."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...model.targets import derives_from
from ..file import Base, TicketError, dtype_name

# Through these settings a configuration can name code to fetch, or another file to open.
UNSAFE = {
    "attn_implementation",
    "auto_map",
    "custom_pipelines",
    "experts_implementation",
    "quantization_config",
    "transformers_weights",
    "use_pretrained_backbone",
}


def describe(model: Any) -> Base | None:
    if not derives_from(model, "PreTrainedModel"):
        return None
    # FSDP2 and parametrize derive a class of their own from the model's.
    kind = next(
        cls for cls in type(model).__mro__ if not cls.__name__.startswith(("FSDP", "Parametrized"))
    )
    prefix = "" if kind.__module__.startswith("transformers.") else f"{kind.__module__}."
    name = model.config.name_or_path
    settings = model.config.to_diff_dict() | {"dtype": dtype_name(model.dtype)}
    return Base(
        library="transformers",
        architecture=prefix + kind.__name__,
        name=os.path.abspath(name) if os.path.isdir(name) else name or None,
        revision=None,
        settings=json.dumps(settings, default=lambda _: None),
    )


def build(base: Base, **options: Any) -> nn.Module:
    import transformers

    kind: Any = getattr(transformers, base.architecture, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ())[1:]:
        raise TicketError(
            f"{base.architecture!r} is not a model class of transformers; "
            "build the model yourself, and call torchprune_ds.load_ticket"
        )
    config = kind.config_class.from_dict(json.loads(base.settings, object_hook=_without_unsafe))
    options = {"dtype": config.dtype, "revision": base.revision} | options
    if base.name is None:
        return kind(config).to(options["dtype"])
    safe = {"use_safetensors": True, "trust_remote_code": False}
    with _quietly(hide_bars=os.path.isdir(base.name)):
        return kind.from_pretrained(
            base.name, config=config, ignore_mismatched_sizes=True, **safe, **options
        )


def _without_unsafe(settings: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in settings.items() if k not in UNSAFE and not k.startswith("_")}


@contextlib.contextmanager
def _quietly(hide_bars: bool) -> Iterator[None]:
    """The library would warn of the missing tensors that the ticket is about to supply."""
    from transformers.utils import logging

    verbosity, hide_bars = logging.get_verbosity(), hide_bars and logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()
