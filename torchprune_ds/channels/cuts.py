"""What to cut from a model's tensors, and the sizes that its modules then have."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..model.resizing import resize, stored_tensors
from .layout import Layout, flags_at


@dataclass
class Cuts:
    # By tensor and axis, the positions that stay.
    flags: dict[str, dict[int, Tensor]]
    # By "path.attribute".
    sizes: dict[str, int]

    @classmethod
    def of(cls, layout: Layout, kept: Tensor) -> "Cuts":
        cuts = cls({}, {})
        for name, axis, units, _ in layout.slices():
            if not (flags := flags_at(kept, units)).all():
                cuts.flags.setdefault(name, {})[axis] = flags
        for name, ids in layout.record.sizes.items():
            if not (flags := flags_at(kept, layout.units_at(ids))).all():
                cuts.sizes[name] = int(flags.sum())
        return cuts

    def mask(self, name: str, shape: torch.Size) -> Tensor:
        mask = torch.ones(shape, dtype=torch.bool, device="cpu")
        for axis, flags in self.flags.get(name, {}).items():
            mask.movedim(axis, 0)[~flags] = False
        return mask

    def apply(self, model: nn.Module) -> None:
        tensors, values = stored_tensors(model), {}
        for name, by_axis in self.flags.items():
            value = tensors[name].detach()
            for axis, flags in by_axis.items():
                value = value.index_select(axis, flags.nonzero()[:, 0].to(value.device))
            values[name] = value
        resize(model, values, self.sizes)
