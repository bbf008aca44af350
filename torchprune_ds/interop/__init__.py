"""Working with torch's one-shot pruning calls, and with Hugging Face's ``Trainer``."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .trainer import Trainer as Trainer


def __getattr__(name: str) -> Any:
    # It needs transformers, which is optional and slow to import.
    if name == "Trainer":
        return importlib.import_module(f"{__name__}.trainer").Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
