"""The few vector operations that Numba's loop vectoriser does not find by itself.

They work on 64 entries at once and describe them by the bits of one integer. LLVM lowers them to
whatever the CPU has. Numba's cache watches ``loops.py`` alone: edit that file along with this one.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 64
CACHE_LINE = 64
PREFETCH_BYTES = 4096
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000


def _vector_at(builder: Any, address: Any, bits: int) -> tuple[Any, Any]:
    """A pointer to 64 integers. Prefetching later ones halves the time for a large tensor."""
    vector, word = ir.VectorType(ir.IntType(bits), LANES), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + LANES * bits // 8, CACHE_LINE):
        ahead = builder.inttoptr(builder.add(address, address.type(offset)), cgutils.voidptr_t)
        builder.call(prefetch, [ahead, word(0), word(3), word(1)])
    return builder.inttoptr(address, vector.as_pointer()), vector


def _broadcast(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), LANES)(None))


@intrinsic
def pointer(_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@intrinsic
def count_bits(_context: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), emit


@intrinsic
def classify(_context: Any, address: Any, low: Any, high: Any, signed: Any) -> Any:
    """Which float32 keys lie above `high`, and which are open: within bounds, or not finite."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, vector = _vector_at(builder, arguments[0], 32)
        low, high = (_broadcast(builder, bound) for bound in arguments[1:3])
        bits = builder.load(source, align=4)
        magnitude = builder.and_(bits, vector(MAGNITUDE))
        negative = builder.icmp_signed(
            "<", builder.select(arguments[3], bits, magnitude), vector(0)
        )
        keys = builder.select(negative, builder.neg(magnitude), magnitude)
        above = builder.icmp_signed(">", keys, high)
        inside = builder.and_(builder.icmp_signed(">=", keys, low), builder.not_(above))
        open_ = builder.or_(inside, builder.icmp_signed(">=", magnitude, vector(INFINITY)))
        words = [builder.bitcast(flags, ir.IntType(LANES)) for flags in (above, open_)]
        return context.make_tuple(builder, signature.return_type, words)

    result = types.UniTuple(types.int64, 2)
    return result(types.int64, types.int32, types.int32, types.boolean), emit


@intrinsic
def copy_selected(_context: Any, values: Any, out: Any, word: Any, itemsize: Any) -> Any:
    """Copy the entries whose bit is set and zero the rest. Moving bits serves every dtype."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        values, out, word, itemsize = arguments
        flags = builder.bitcast(word, ir.VectorType(ir.IntType(1), LANES))
        for size in (4, 2, 1, 8):
            with builder.if_then(builder.icmp_signed("==", itemsize, itemsize.type(size))):
                source, vector = _vector_at(builder, values, 8 * size)
                kept = builder.select(flags, builder.load(source, align=size), vector(None))
                builder.store(kept, _vector_at(builder, out, 8 * size)[0], align=size)

    return types.void(types.int64, types.int64, types.int64, types.int64), emit
