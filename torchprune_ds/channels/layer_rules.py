"""How labels pass through the operators that have weights, and through attention."""

import math

import numpy as np

from .context import Op
from .labels import Ids, Value
from .shape_rules import broadcast, opaque


def _contract(op: Op, ours: Ids | None, weight: Value, inputs: int, outputs: int) -> Ids | None:
    """Sum `ours` against one axis of `weight`. Returns the labels of its outputs."""
    theirs, written = weight.axes[inputs], weight.axes[outputs]
    if weight.parameter is None:
        # No mask could silence a channel here.
        op.pin(ours, theirs)
        return written
    op.join(ours, theirs)
    for uses, ids in ((op.record.readers, theirs), (op.record.writers, written)):
        if ids is not None:
            uses.append((weight.parameter, ids))
    return written


def _finish(op: Op, axes: list[Ids | None], bias: Value | None) -> Value:
    result = op.result(axes)
    return result if bias is None else op.result(broadcast(op, [result, bias], op.shape))


def linear(op: Op) -> Value | list[Value]:
    value, weight = op.first, op.args["weight"]
    if len(weight.shape) != 2:
        return opaque(op)
    flipped = Value(weight.shape[::-1], weight.axes[::-1], weight.parameter)
    return _product(op, value, flipped, op.args["bias"])


def product(op: Op) -> Value | list[Value]:
    *bias, left, right = op.operands()
    if min(len(left.shape), len(right.shape)) < 2:
        return opaque(op)
    return _product(op, left, right, bias[0] if bias else None)


def _product(op: Op, left: Value, right: Value, bias: Value | None) -> Value:
    written = _contract(op, left.axes[-1], right, -2, -1)
    if len(right.shape) == 2:
        leading = list(left.axes[:-1])
    else:
        stacks = [Value(value.shape[:-2], value.axes[:-2]) for value in (left, right)]
        leading = [*broadcast(op, stacks, op.shape[:-2]), left.axes[-2]]
    op.note_size(right.axes[-2], "in_features", "nx", owner=right)
    op.note_size(written, "out_features", "nf", owner=right)
    count = math.prod(op.shape) * left.shape[-1]
    op.record.work.append((count, [*leading, written, right.axes[-2]], right.parameter))
    return _finish(op, [*leading, written], bias)


def convolution(op: Op) -> Value | list[Value]:
    value, weight, bias, groups = op.first, op.args["weight"], op.args["bias"], op.args["groups"]
    taps, is_transposed = len(weight.shape) - 2, "transpose" in op.name
    *batch, channels = value.axes[:-taps]
    op.pin(*value.axes[-taps:], *weight.axes[2:])
    if groups == 1:
        written = _contract(op, channels, weight, *((0, 1) if is_transposed else (1, 0)))
        factors = [written, channels]
    else:
        # A group goes as a whole. A transposed weight lists its inputs first.
        op.pin(weight.axes[1])
        written = op.record.labels.fresh(op.shape[-taps - 1]) if is_transposed else weight.axes[0]
        read = op.join(channels, weight.axes[0]) if is_transposed else channels
        factors = [op.join(*(_by_group(op, ids, groups) for ids in (read, written)))]
        op.note_size(factors[0], "groups", owner=weight)
    if bias is not None:
        op.join(written, bias.axes[0])
    op.note_size(channels, "in_channels", owner=weight)
    op.note_size(written, "out_channels", owner=weight)
    count = math.prod(value.shape if is_transposed else op.shape) * math.prod(weight.shape[1:])
    op.record.work.append((count, factors, weight.parameter))
    return op.result([*batch, written, *[None] * taps])


def _by_group(op: Op, ids: Ids | None, groups: int) -> Ids | None:
    return None if ids is None else op.record.labels.join_rows(ids.reshape(groups, -1))


def channel_norm(op: Op) -> Value:
    """Normalisation that is computed within each channel, or each group of them."""
    value, *vectors = op.operands()
    op.pin(*value.axes[:1], *value.axes[2:])
    channels = op.join(value.axes[1], *(vector.axes[0] for vector in vectors))
    op.note_size(channels, "num_features", "num_channels")
    if "num_groups" in op.args:
        op.note_size(_by_group(op, channels, op.args["num_groups"]), "num_groups")
    return op.result(value.axes)


def layer_norm(op: Op) -> Value:
    """A silent channel would still count in the mean and the variance."""
    value, *vectors = op.operands()
    mixed = value.axes[-len(op.args["normalized_shape"]) :]
    op.pin(*mixed, *(ids for vector in vectors for ids in vector.axes))
    return op.result(value.axes)


def prelu(op: Op) -> Value:
    value, slopes = op.operands()
    if math.prod(slopes.shape) > 1:
        op.note_size(op.join(value.axes[1], slopes.axes[0]), "num_parameters")
    return op.result(value.axes)


def embedding(op: Op) -> Value:
    table, indices = op.operands()
    op.pin(table.axes[0], *indices.axes)
    op.note_size(table.axes[1], "embedding_dim", owner=table)
    return op.result([*[None] * len(indices.shape), table.axes[1]])


def attention(op: Op) -> Value | list[Value]:
    query, key, value, *mask = operands = op.operands()
    if min(len(operand.shape) for operand in operands[:3]) < 3:
        return opaque(op)
    op.pin(*(ids for operand in operands for ids in operand.axes[-2:]))
    if op.args["enable_gqa"]:
        # A key serves several queries, and goes with them all.
        shared = op.join(_by_group(op, query.axes[-3], key.shape[-3]), key.axes[-3], value.axes[-3])
        each = None if shared is None else np.repeat(shared, query.shape[-3] // key.shape[-3])
        operands = [Value(query.shape, (*query.axes[:-3], each, None, None)), *mask]
    stacks = [Value(operand.shape[:-2], operand.axes[:-2]) for operand in operands]
    leading = broadcast(op, stacks, op.shape[:-2])
    count = math.prod(op.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])
    op.record.work.append((count, leading, None))
    return op.result([*leading, None, None])
