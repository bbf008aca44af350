"""Vector operations for Numba, whose own vectoriser neither prefetches nor makes bit masks.

Arithmetic works on vectors of 16 floats. Selection works on 64 entries at once, and describes them
by a *word*: an integer with a flag for each, the first in its lowest bit. An operation on memory
takes an address and the number of entries left there, and never goes past them. LLVM lowers all of
this to whatever the CPU has.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import boolean, float32, int32, int64, types, void
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin, models, register_model

LANES = 16
WORD = 64
CACHE_LINE = 64
PREFETCH_BYTES = 4096
SIGN = 0x80000000
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000

I1, I32, I64 = map(ir.IntType, (1, 32, 64))
INTS, FLOATS = (ir.VectorType(kind, LANES) for kind in (I32, ir.FloatType()))


class Floats(types.Type):
    """The Numba type of a vector. It has ``+``, ``-``, ``*``, ``/`` and ``abs``."""


floats = Floats("float32x16")
register_model(Floats)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _operation(signature: Any, name: Any = None) -> Callable[[Any], Any]:
    """Let loops call the decorated function, less its first argument, or `name` in its stead."""

    def register(emit: Any) -> Any:
        key = name or emit
        infer_global(key, types.Function(make_concrete_template(key.__name__, key, [signature])))
        lower_builtin(key, *signature.args)(lambda _, b, __, arguments: emit(b, *arguments))
        return emit

    return register


def _llvm(b: IRBuilder, name: str, result: ir.Type, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), arguments)


def _repeated(b: IRBuilder, value: Value, lanes: int = LANES) -> Value:
    empty = ir.VectorType(value.type, lanes)(None)
    first = b.insert_element(empty, value, I32(0))
    return b.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def _flags(b: IRBuilder, word: Value, lanes: int = LANES) -> Value:
    return b.bitcast(b.trunc(word, ir.IntType(lanes)), ir.VectorType(I1, lanes))


def _lane_masks(b: IRBuilder, word: Value, bits: int, lanes: int) -> Value:
    """Each flag in every bit of a lane. Without AVX-512, shifts are far cheaper than selects."""
    kind, parts = (ir.VectorType(ir.IntType(bits), count) for count in (lanes, WORD // bits))
    sources = ir.VectorType(I32, lanes)([lane // bits for lane in range(lanes)])
    spread = b.shuffle_vector(b.bitcast(word, parts), parts(None), sources)
    return b.ashr(b.shl(spread, kind([~lane % bits for lane in range(lanes)])), kind(bits - 1))


def _word(b: IRBuilder, flags: Value) -> Value:
    return b.zext(b.bitcast(flags, ir.IntType(flags.type.count)), I64)


# --- Memory ---


@_operation(types.voidptr(int64))
def pointer(b: IRBuilder, address: Value) -> Value:
    return b.inttoptr(address, cgutils.voidptr_t)


@_operation(void(int64))
def prefetch(b: IRBuilder, address: Value, size: int = CACHE_LINE) -> None:
    """Ask for what lies a page ahead, which halves the time for a tensor outside the cache."""
    for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + size, CACHE_LINE):
        ahead = pointer(b, b.add(address, I64(offset)))
        _llvm(b, "prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))


@_operation(int64(int64))
def existing(b: IRBuilder, left: Value) -> Value:
    """The word that flags the entries that are left."""
    partial = b.sub(b.shl(I64(1), left), I64(1))
    return b.select(b.icmp_signed("<", left, I64(WORD)), partial, I64(-1))


def _load(b: IRBuilder, address: Value, left: Value, bits: int, lanes: int = LANES) -> Value:
    kind = ir.VectorType(ir.IntType(bits), lanes)
    source, result = b.inttoptr(address, kind.as_pointer()), cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", left, I64(lanes)), likely=True) as (whole, partial):
        with whole:
            b.store(b.load(source, align=1), result)
        with partial:
            name, flags = f"masked.load.v{lanes}i{bits}.p0", _flags(b, existing(b, left), lanes)
            b.store(_llvm(b, name, kind, source, I32(1), flags, kind(None)), result)
    return b.load(result)


def _store(b: IRBuilder, address: Value, left: Value, vector: Value) -> None:
    bits, lanes = vector.type.element.width, vector.type.count
    target = b.inttoptr(address, vector.type.as_pointer())
    with b.if_else(b.icmp_signed(">=", left, I64(lanes)), likely=True) as (whole, partial):
        with whole:
            b.store(vector, target, align=1)
        with partial:
            name, flags = f"masked.store.v{lanes}i{bits}.p0", _flags(b, existing(b, left), lanes)
            _llvm(b, name, ir.VoidType(), vector, target, I32(1), flags)


@_operation(floats(int64, int64))
def load(b: IRBuilder, address: Value, left: Value) -> Value:
    """Entries past the end read as 0."""
    return b.bitcast(_load(b, address, left, 32), FLOATS)


@_operation(floats(int64, int64))
def load_bfloat16(b: IRBuilder, address: Value, left: Value) -> Value:
    return b.bitcast(b.shl(b.zext(_load(b, address, left, 16), INTS), INTS(16)), FLOATS)


@_operation(void(int64, int64, floats))
def store(b: IRBuilder, address: Value, left: Value, vector: Value) -> None:
    _store(b, address, left, b.bitcast(vector, INTS))


# --- Words ---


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
    prefetch(b, address, 4 * WORD)
    result = cgutils.alloca_once(b, ir.ArrayType(I64, 4))
    # As one path, the two cases do not fit in AVX2's registers.
    with b.if_else(signed) as branches:
        for branch, with_sign in zip(branches, (True, False), strict=True):
            with branch:
                words = _classify(b, _load(b, address, left, 32, WORD), with_sign, low, high)
                words = [b.and_(word, existing(b, left)) for word in words]
                b.store(cgutils.pack_array(b, words), result)
    return b.load(result)


def _classify(b: IRBuilder, bits: Value, signed: bool, low: Value, high: Value) -> list[Value]:
    magnitude = b.and_(bits, bits.type(MAGNITUDE))
    negative = b.icmp_unsigned(">", bits, bits.type(SIGN))
    keys = b.select(negative, b.neg(magnitude), magnitude) if signed else magnitude
    above, reaching = (
        _word(b, b.icmp_signed(">", keys, _repeated(b, bound, WORD)))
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
            prefetch(b, source, WORD * size)
            prefetch(b, target, WORD * size)
            vector = _load(b, source, left, 8 * size, WORD)
            _store(b, target, left, b.and_(vector, _lane_masks(b, word, 8 * size, WORD)))


# --- Arithmetic ---

for _symbol, _name in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _operation(floats(floats, floats), getattr(operator, _symbol))(
        lambda b, x, y, name=_name: getattr(b, name)(x, y, flags=["contract"])
    )


@_operation(floats(floats), abs)
def _absolute(b: IRBuilder, x: Value) -> Value:
    return _llvm(b, f"fabs.v{LANES}f32", FLOATS, x)


@_operation(floats(float32))
def repeat(b: IRBuilder, value: Value) -> Value:
    return _repeated(b, value)


@_operation(floats(floats))
def first_repeated(b: IRBuilder, x: Value) -> Value:
    return _repeated(b, b.extract_element(x, I32(0)))


@_operation(floats(floats))
def inverse_root(b: IRBuilder, x: Value) -> Value:
    return b.fdiv(FLOATS(1), _llvm(b, f"sqrt.v{LANES}f32", FLOATS, x))


@_operation(floats(floats, floats, floats, floats))
def where_less(b: IRBuilder, x: Value, y: Value, then: Value, otherwise: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), then, otherwise)


@_operation(floats(int64, floats))
def negate_flagged(b: IRBuilder, word: Value, x: Value) -> Value:
    signs = b.and_(_lane_masks(b, word, 32, LANES), INTS(SIGN))
    return b.bitcast(b.xor(b.bitcast(x, INTS), signs), FLOATS)


@_operation(float32(floats))
def total(b: IRBuilder, x: Value) -> Value:
    zero = FLOATS.element(0)
    result = _llvm(b, f"vector.reduce.fadd.v{LANES}f32", zero.type, zero, x)
    result.fastmath.add("reassoc")
    return result


# --- Stacks: as many vectors as there are damped directions, all held in registers ---

STACK = 9
stack = types.UniTuple(floats, STACK)


def _stack(b: IRBuilder, member: Callable[[int], Value]) -> Value:
    return cgutils.pack_array(b, [member(j) for j in range(STACK)])


def _add_product(b: IRBuilder, base: Value, x: Value, y: Value) -> Value:
    return _llvm(b, f"fmuladd.v{LANES}f32", FLOATS, x, y, base)


@_operation(stack(floats))
def stack_of(b: IRBuilder, x: Value) -> Value:
    return _stack(b, lambda _: x)


@_operation(stack(int64))
def load_stack(b: IRBuilder, address: Value) -> Value:
    return b.load(b.inttoptr(address, ir.ArrayType(FLOATS, STACK).as_pointer()), align=4)


@_operation(void(int64, stack))
def store_stack(b: IRBuilder, address: Value, xs: Value) -> None:
    b.store(xs, b.inttoptr(address, xs.type.as_pointer()), align=4)


@_operation(stack(stack, stack, floats))
def add_products(b: IRBuilder, bases: Value, xs: Value, y: Value) -> Value:
    return _stack(
        b, lambda j: _add_product(b, b.extract_value(bases, j), b.extract_value(xs, j), y)
    )


@_operation(floats(stack, stack))
def inner_product(b: IRBuilder, xs: Value, ys: Value) -> Value:
    result = FLOATS(None)
    for j in range(STACK):
        result = _add_product(b, result, b.extract_value(xs, j), b.extract_value(ys, j))
    return result


@_operation(types.UniTuple(stack, 2)(stack, int64))
def totals(b: IRBuilder, xs: Value, factors: Value) -> Value:
    """The total of each vector, repeated, and the same times the floats at `factors`."""
    sums = [total(b, b.extract_value(xs, j)) for j in range(STACK)]
    first = b.inttoptr(factors, FLOATS.element.as_pointer())
    scaled = [b.fmul(sums[j], b.load(b.gep(first, [I32(j)]))) for j in range(STACK)]
    stacks = [cgutils.pack_array(b, [_repeated(b, x) for x in row]) for row in (sums, scaled)]
    return cgutils.pack_array(b, stacks)
