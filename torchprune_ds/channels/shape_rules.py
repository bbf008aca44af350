"""How labels pass through the operators that move values, or treat each channel by itself."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .attributes import head_counts, width_names
from .context import Op
from .labels import Ids, Value


def opaque(op: Op) -> list[Value]:
    """The rule for any operator that has no other."""
    op.pin(*(ids for value in op.operands() for ids in value.axes))
    return unlabelled(op)


def unlabelled(op: Op) -> list[Value]:
    return [Value(shape, (None,) * len(shape)) for shape in op.shapes]


def same(op: Op) -> Value:
    return op.result(op.first.axes, op.first.parameter)


def like(op: Op) -> Value:
    return op.result(op.first.axes)


def broadcast(op: Op, operands: Sequence[Value], shape: tuple[int, ...]) -> list[Ids | None]:
    axes = []
    for axis, size in enumerate(shape, -len(shape)):
        present = (value for value in operands if len(value.shape) >= -axis)
        axes.append(op.join(*(v.axes[axis] for v in present if v.shape[axis] == size)))
    return axes


def pointwise(op: Op) -> Value:
    return op.result(broadcast(op, op.operands(), op.shape))


def expand(op: Op) -> Value:
    _note_sizes(op, op.first.axes)
    return op.result(broadcast(op, [op.first], op.shape))


def permute(op: Op) -> Value:
    """Torch itself shows the order, on a tensor whose axes have sizes that name them."""
    probe = torch.empty(tuple(range(2, len(op.shape) + 2)), device="meta")
    order = op.target(probe, *list(op.args.values())[1:]).shape
    return op.result((op.first.axes[size - 2] for size in order), op.first.parameter)


def reshape(op: Op) -> Value | list[Value]:
    value, axes = op.first, list[Ids | None]([None] * len(op.shape))
    if 0 in op.shape or math.prod(op.shape) != math.prod(value.shape):
        return opaque(op)
    is_view = True
    for sources, places in _runs(value.shape, op.shape):
        labelled = [(axis, ids) for axis in sources if (ids := value.axes[axis]) is not None]
        if len(labelled) != 1:
            op.pin(*(ids for _, ids in labelled))
            continue
        ((axis, ids),), sizes = labelled, [op.shape[place] for place in places]
        spread = ids.reshape([-1 if source == axis else 1 for source in sources])
        grid = np.broadcast_to(spread, [value.shape[source] for source in sources]).reshape(sizes)
        carrier = _carrier(op, grid, places)
        rows = np.moveaxis(grid, carrier, 0).reshape(sizes[carrier], -1)
        axes[places[carrier]] = op.record.labels.join_rows(rows)
        is_view &= len(sources) == len(places) == 1
        if len(sources) == 1 < len(places):
            op.record.heads.append(rows[:, 0])
    _note_sizes(op, [*axes, *value.axes])
    return op.result(axes, value.parameter if is_view else None)


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same entries. Sizes of 1 are in none."""
    sources, places = ([i for i, size in enumerate(shape) if size > 1] for shape in (old, new))
    while sources:
        left, right = [sources.pop(0)], [places.pop(0)]
        while gap := math.prod(old[i] for i in left) - math.prod(new[i] for i in right):
            (left if gap < 0 else right).append((sources if gap < 0 else places).pop(0))
        yield left, right


def _carrier(op: Op, grid: Ids, places: list[int]) -> int:
    """Which of the new axes is to shrink. The others then join their labels, as within a head."""
    for axis in range(grid.ndim):
        rows = np.moveaxis(grid, axis, 0).reshape(grid.shape[axis], -1)
        if (rows == rows[:, :1]).all():
            return axis
    given = op.args.get("size", op.args.get("shape"))
    counts = head_counts(op.modules[op.path]).values()
    # From the inside out, since a fused projection has its three parts before its heads.
    heads = [axis for axis in reversed(range(grid.ndim - 1)) if grid.shape[axis] in counts]
    inferred = [axis for axis, place in enumerate(places) if given and given[place] == -1]
    return next(itertools.chain(heads, inferred), 0)


def _note_sizes(op: Op, axes: Sequence[Ids | None]) -> None:
    module = op.modules[op.path]
    for ids in axes:
        op.note_size(ids, *head_counts(module), *width_names(module))


def along(op: Op) -> list[Value]:
    """An operator that reduces, mixes or picks along some axes, and leaves the others alone."""
    value, dims = op.first, op.args.get("dim", op.args.get("dims"))
    if len(op.operands()) > 1 and op.name != "index_select":
        return opaque(op)
    dims = [dims] if isinstance(dims, int) else dims or range(len(value.shape))
    return _keeping(op, {dim % max(len(value.shape), 1) for dim in dims})


def spatial(op: Op) -> list[Value]:
    """Pooling and resizing. The name says over how many of the last axes."""
    rank, count = len(op.first.shape), int(re.findall(r"(\d)d", op.name)[0])
    return _keeping(op, set(range(rank - count, rank)))


def pad(op: Op) -> list[Value]:
    last, sides = len(op.shape) - 1, op.args["pad"]
    return _keeping(op, {last - place // 2 for place, side in enumerate(sides) if side})


def _keeping(op: Op, touched: set[int]) -> list[Value]:
    axes = list(enumerate(op.first.axes))
    op.pin(*(ids for axis, ids in axes if axis in touched))
    op.pin(*(ids for value in op.operands()[1:] for ids in value.axes))
    if len(op.shape) < len(axes):
        axes = [(axis, ids) for axis, ids in axes if axis not in touched]
    kept = tuple(None if axis in touched else ids for axis, ids in axes)
    return [Value(shape, kept) for shape in op.shapes]


def pieces(op: Op) -> list[Value]:
    """Slicing and splitting. Torch itself cuts the labels."""
    value, axis = op.first, op.args["dim"] % len(op.first.shape)
    if len(op.operands()) > 1:
        return opaque(op)
    if (ids := value.axes[axis]) is None or op.shape == value.shape:
        return [Value(shape, value.axes) for shape in op.shapes]
    cut = op.target(torch.tensor(ids, device="cpu"), *list((op.args | {"dim": 0}).values())[1:])
    parts = [part.numpy() for part in ([cut] if isinstance(cut, torch.Tensor) else cut)]
    if len(parts) > 1 and len({len(part) for part in parts}) == 1:
        # Equal pieces must stay equal.
        op.join(*parts)
    op.record.pieces += parts
    _note_sizes(op, parts)
    # An axis of size 1 may be broadcast, so it carries no label.
    op.pin(*(part for part in parts if len(part) == 1))
    before, after = value.axes[:axis], value.axes[axis + 1 :]
    return [
        Value(shape, (*before, part if len(part) > 1 else None, *after))
        for shape, part in zip(op.shapes, parts, strict=True)
    ]


def concatenate(op: Op) -> Value:
    axis = op.args["dim"] % len(op.shape)
    # An empty cache has one axis, whatever it is joined to.
    values = [value for value in op.operands() if value.shape != (0,)]
    if op.name == "stack":
        axes = broadcast(op, values, values[0].shape)
        return op.result([*axes[:axis], None, *axes[axis:]])

    def labels_of(value: Value) -> Ids:
        if (ids := value.axes[axis]) is None:
            op.pin(ids := op.record.labels.fresh(value.shape[axis]))
        return ids

    is_labelled = any(value.axes[axis] is not None for value in values)
    joined = np.concatenate(list(map(labels_of, values))) if is_labelled else None
    return op.result(
        joined if other == axis else op.join(*(value.axes[other] for value in values))
        for other in range(len(op.shape))
    )
