"""Vector operations for Numba, whose own vectoriser neither prefetches nor makes bit masks.

Each works on 64 entries at once, and describes them by a *word*: an integer with a flag for each,
the first in its lowest bit. It takes an address and the number of entries left there, and never
goes past them. LLVM lowers all of this to whatever the CPU has.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import boolean, int32, int64, types, void
from numba.core import cgutils
from numba.core.typing.templates import Signature, infer_global, make_concrete_template
from numba.extending import lower_builtin

LANES = 16
WORD = 64
CACHE_LINE = 64
PREFETCH_BYTES = 4096
SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000

I1, I32, I64 = map(ir.IntType, (1, 32, 64))
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(ir.FloatType(), WORD)


def _operation(signature: Signature) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let loops call the decorated function, less its first argument."""

    def register(emit: Callable[..., Any]) -> Callable[..., Any]:
        infer_global(emit, types.Function(make_concrete_template(emit.__name__, emit, [signature])))
        lower_builtin(emit, *signature.args)(lambda _, b, __, arguments: emit(b, *arguments))
        return emit

    return register


def _llvm(b: IRBuilder, name: str, result: ir.Type, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), arguments)


def _repeated(b: IRBuilder, value: Value) -> Value:
    empty = ir.VectorType(value.type, WORD)(None)
    first = b.insert_element(empty, value, I32(0))
    return b.shuffle_vector(first, empty, ir.VectorType(I32, WORD)(None))


def _lane_masks(b: IRBuilder, word: Value, bits: int) -> Value:
    """Each flag in every bit of a lane. Without AVX-512, shifts are far cheaper than selects."""
    kind, parts = (ir.VectorType(ir.IntType(bits), count) for count in (WORD, WORD // bits))
    sources = ir.VectorType(I32, WORD)([lane // bits for lane in range(WORD)])
    spread = b.shuffle_vector(b.bitcast(word, parts), parts(None), sources)
    return b.ashr(b.shl(spread, kind([~lane % bits for lane in range(WORD)])), kind(bits - 1))


def _word(b: IRBuilder, flags: Value) -> Value:
    return b.zext(b.bitcast(flags, ir.IntType(flags.type.count)), I64)


@_operation(types.voidptr(int64))
def pointer(b: IRBuilder, address: Value) -> Value:
    return b.inttoptr(address, cgutils.voidptr_t)


def _prefetch(b: IRBuilder, address: Value, size: int) -> None:
    """Ask for what lies a page ahead, which halves the time for a tensor outside the cache."""
    for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + size, CACHE_LINE):
        ahead = pointer(b, b.add(address, I64(offset)))
        _llvm(b, "prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))


def _existing(b: IRBuilder, left: Value, lanes: int = WORD) -> Value:
    """Flags for the entries that are left."""
    partial = b.sub(b.shl(I64(1), left), I64(1))
    word = b.select(b.icmp_signed("<", left, I64(WORD)), partial, I64(-1))
    return b.bitcast(b.trunc(word, ir.IntType(lanes)), ir.VectorType(I1, lanes))


def _load(b: IRBuilder, address: Value, left: Value, bits: int, lanes: int = WORD) -> Value:
    """Entries past the end read as 0."""
    kind = ir.VectorType(ir.IntType(bits), lanes)
    source, result = b.inttoptr(address, kind.as_pointer()), cgutils.alloca_once(b, kind)
    _prefetch(b, address, lanes * bits // 8)
    with b.if_else(b.icmp_signed(">=", left, I64(lanes)), likely=True) as (whole, partial):
        with whole:
            b.store(b.load(source, align=1), result)
        with partial:
            name, flags = f"masked.load.v{lanes}i{bits}.p0", _existing(b, left, lanes)
            b.store(_llvm(b, name, kind, source, I32(1), flags, kind(None)), result)
    return b.load(result)


def _store(b: IRBuilder, address: Value, left: Value, vector: Value) -> None:
    bits, target = vector.type.element.width, b.inttoptr(address, vector.type.as_pointer())
    _prefetch(b, address, WORD * bits // 8)
    with b.if_else(b.icmp_signed(">=", left, I64(WORD)), likely=True) as (whole, partial):
        with whole:
            b.store(vector, target, align=1)
        with partial:
            name = f"masked.store.v{WORD}i{bits}.p0"
            _llvm(b, name, ir.VoidType(), vector, target, I32(1), _existing(b, left))


@_operation(int64(int64))
def count_bits(b: IRBuilder, word: Value) -> Value:
    return b.ctpop(word)


@_operation(int64(int64, int64))
def load_word(b: IRBuilder, address: Value, left: Value) -> Value:
    return b.bitcast(_load(b, address, b.ashr(b.add(left, I64(7)), I64(3)), 8, WORD // 8), I64)


@_operation(types.UniTuple(int64, 4)(int64, int64, boolean, int32, int32))
def classify(
    b: IRBuilder, address: Value, left: Value, signed: Value, low: Value, high: Value
) -> Value:
    """Words for the float32 keys that lie above `high`, within the bounds and below zero.

    A fourth is 0 if all are finite. A key is the bits of the magnitude, with the sign if `signed`:
    integers compare alike whether or not the CPU flushes denormals.
    """
    result = cgutils.alloca_once(b, ir.ArrayType(I64, 4))
    # As one path, the two cases do not fit in AVX2's registers.
    with b.if_else(signed) as branches:
        for branch, with_sign in zip(branches, (True, False), strict=True):
            with branch:
                words = _classify(b, _load(b, address, left, 32), with_sign, low, high)
                words = [b.and_(word, _word(b, _existing(b, left))) for word in words]
                b.store(cgutils.pack_array(b, words), result)
    return b.load(result)


def _classify(b: IRBuilder, bits: Value, signed: bool, low: Value, high: Value) -> list[Value]:
    magnitude = b.and_(bits, bits.type(MAGNITUDE))
    negative = b.icmp_unsigned(">", bits, bits.type(SIGN))
    keys = b.select(negative, b.neg(magnitude), magnitude) if signed else magnitude
    above, reaching = (
        _word(b, b.icmp_signed(">", keys, _repeated(b, bound)))
        for bound in (high, b.sub(low, I32(1)))
    )
    # Comparing costs more than taking a maximum.
    vectors = (INTS(list(range(start, start + LANES))) for start in range(0, WORD, LANES))
    largest = functools.reduce(
        lambda x, y: _llvm(b, f"smax.v{LANES}i32", INTS, x, y),
        (b.shuffle_vector(magnitude, magnitude, vector) for vector in vectors),
    )
    broken = _word(b, b.icmp_signed(">=", largest, INTS(INFINITY)))
    return [above, b.xor(reaching, above), _word(b, negative), broken]


@_operation(void(int64, int64, int64, int64, int64))
def copy_flagged(
    b: IRBuilder, target: Value, left: Value, word: Value, source: Value, itemsize: Value
) -> None:
    """Copy the entries whose flag is set and zero the rest. Moving bits serves every dtype."""
    for size in (4, 2, 1, 8):
        with b.if_then(b.icmp_signed("==", itemsize, I64(size))):
            vector = _load(b, source, left, 8 * size)
            _store(b, target, left, b.and_(vector, _lane_masks(b, word, 8 * size)))


@_operation(void(int64, int64, int64, int64, int64, int64))
def multiply_flagged(
    b: IRBuilder, target: Value, left: Value, word: Value, x: Value, y: Value, itemsize: Value
) -> None:
    """Multiply float32 or bfloat16 entries in float32, and negate the flagged products."""
    signs = _lane_masks(b, word, 32)
    kind = signs.type
    for size in (4, 2):
        with b.if_then(b.icmp_signed("==", itemsize, I64(size))):
            factors = (b.zext(_load(b, address, left, 8 * size), kind) for address in (x, y))
            product = b.fmul(*(b.bitcast(b.shl(f, kind(32 - 8 * size)), FLOATS) for f in factors))
            _store(b, target, left, b.xor(b.bitcast(product, kind), b.and_(signs, kind(SIGN))))
