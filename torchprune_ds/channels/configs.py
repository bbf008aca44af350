"""The Hugging Face configuration that describes a shrunk model, where there is one."""

from typing import Any

import torch
from torch import Tensor, nn

from ..model.resizing import stored_tensors
from ..model.targets import derives_from
from .cuts import Cuts
from .layout import Layout, flags_at

WIDTH_FIELDS = (
    "intermediate_size",
    "n_inner",
    "d_ff",
    "ffn_dim",
    "encoder_ffn_dim",
    "decoder_ffn_dim",
    "hidden_dim",
)
HEAD_FIELDS = "num_attention_heads", "num_key_value_heads", "num_heads"


def has_config(model: nn.Module) -> bool:
    return derives_from(model, "PreTrainedModel")


def config_changes(model: Any, layout: Layout, kept: Tensor) -> dict[str, int] | None:
    """The settings under which the class of `model` builds its shrunk form, or None."""
    cuts, settings = Cuts.of(layout, kept), model.config.to_dict()
    heads = [flags_at(kept, layout.units_at(ids)) for ids in layout.record.heads]
    counts = {len(flags): int(flags.sum()) for flags in heads if not flags.all()}
    widths = {len(f): int(f.sum()) for by_axis in cuts.flags.values() for f in by_axis.values()}
    changes = {key: counts[settings[key]] for key in HEAD_FIELDS if _is_in(settings, key, counts)}
    if changes and "head_dim" in settings:
        usual = model.config.hidden_size // model.config.num_attention_heads
        changes["head_dim"] = settings["head_dim"] or usual
    if "n_inner" in settings:
        settings["n_inner"] = settings["n_inner"] or 4 * model.config.hidden_size
    changes |= {key: widths[settings[key]] for key in WIDTH_FIELDS if _is_in(settings, key, widths)}
    try:
        with torch.device("meta"):
            rebuilt = stored_tensors(type(model)(type(model.config).from_dict(settings | changes)))
    except Exception:
        # A configuration may refuse a size with any kind of error.
        return None
    for name, by_axis in cuts.flags.items():
        if any(rebuilt[name].shape[axis] != flags.sum() for axis, flags in by_axis.items()):
            return None
    resized = (name for name in layout.record.stored if name not in cuts.flags)
    if any(rebuilt[name].shape != layout.record.stored[name].shape for name in resized):
        return None
    return changes


def _is_in(settings: dict[str, Any], key: str, sizes: dict[int, int]) -> bool:
    return type(settings.get(key)) is int and settings[key] in sizes
