"""``layer.weight`` is computed at each read, so a write into it would vanish. This refuses it.

A subclass would see more writes, but much of torch takes only tensors of the exact type.
"""

from typing import NoReturn

from torch import Tensor


def _refuse(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "a masked weight is computed at each read, so writing into it would be lost; "
        "assign to layer.weight, or call torchprune_ds.remove first"
    )


class _Attributes(dict[str, object]):
    def __deepcopy__(self, memo: object) -> dict[str, object]:
        return {}


_IN_PLACE = {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
_REFUSALS = dict.fromkeys(_IN_PLACE - {"requires_grad_", "detach_", "share_memory_"}, _refuse)


def refuse_writes(tensor: Tensor) -> None:
    """Hide the in-place methods, which ``nn.init`` calls. Copies and pickles have them again."""
    tensor.__dict__ = _Attributes(_REFUSALS, __getstate__=dict)
