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
    """The Numba type of a vector. It has ``+``, ``-``, ``*``, ``abs`` and ``<``."""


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


def _llvm(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}"), arguments)


def _repeated(b: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.VectorType(value.type, lanes)(None)
    first = b.insert_element(empty, value, I32(0))
    return b.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def _flags(b: Any, word: Any, lanes: int = LANES) -> Any:
    return b.bitcast(b.trunc(word, ir.IntType(lanes)), ir.VectorType(I1, lanes))


def _sign_bits(b: Any, word: Any, lanes: int = LANES) -> Any:
    """Each flag as the sign bit of a lane. Without AVX-512, shifts are far cheaper than selects."""
    kind, halves = ir.VectorType(I32, lanes), b.bitcast(word, ir.VectorType(I32, 2))
    spread = b.shuffle_vector(halves, halves, kind([lane // 32 for lane in range(lanes)]))
    return b.and_(b.shl(spread, kind([31 - lane % 32 for lane in range(lanes)])), kind(SIGN))


def _word(b: Any, flags: Any) -> Any:
    return b.zext(b.bitcast(flags, ir.IntType(flags.type.count)), I64)


# --- Memory ---


@_operation(types.voidptr(int64))
def pointer(b: Any, address: Any) -> Any:
    return b.inttoptr(address, cgutils.voidptr_t)


@_operation(void(int64))
def prefetch(b: Any, address: Any, size: int = CACHE_LINE) -> None:
    """Ask for what lies a page ahead, which halves the time for a tensor outside the cache."""
    for offset in range(PREFETCH_BYTES, PREFETCH_BYTES + size, CACHE_LINE):
        ahead = pointer(b, b.add(address, I64(offset)))
        _llvm(b, "prefetch.p0", ir.VoidType(), ahead, I32(0), I32(3), I32(1))


@_operation(int64(int64))
def existing(b: Any, left: Any) -> Any:
    """The word that flags the entries that are left."""
    partial = b.sub(b.shl(I64(1), left), I64(1))
    return b.select(b.icmp_signed("<", left, I64(WORD)), partial, I64(-1))


def _load(b: Any, address: Any, left: Any, bits: int, lanes: int = LANES) -> Any:
    kind = ir.VectorType(ir.IntType(bits), lanes)
    source, result = b.inttoptr(address, kind.as_pointer()), cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", left, I64(lanes)), likely=True) as (whole, partial):
        with whole:
            b.store(b.load(source, align=1), result)
        with partial:
            name, flags = f"masked.load.v{lanes}i{bits}.p0", _flags(b, existing(b, left), lanes)
            b.store(_llvm(b, name, kind, source, I32(1), flags, kind(None)), result)
    return b.load(result)


def _store(b: Any, address: Any, left: Any, vector: Any) -> None:
    bits, lanes = vector.type.element.width, vector.type.count
    target = b.inttoptr(address, vector.type.as_pointer())
    with b.if_else(b.icmp_signed(">=", left, I64(lanes)), likely=True) as (whole, partial):
        with whole:
            b.store(vector, target, align=1)
        with partial:
            name, flags = f"masked.store.v{lanes}i{bits}.p0", _flags(b, existing(b, left), lanes)
            _llvm(b, name, ir.VoidType(), vector, target, I32(1), flags)


@_operation(floats(int64, int64))
def load(b: Any, address: Any, left: Any) -> Any:
    """Entries past the end read as 0."""
    return b.bitcast(_load(b, address, left, 32), FLOATS)


@_operation(floats(int64, int64))
def load_bfloat16(b: Any, address: Any, left: Any) -> Any:
    return b.bitcast(b.shl(b.zext(_load(b, address, left, 16), INTS), INTS(16)), FLOATS)


@_operation(void(int64, int64, floats))
def store(b: Any, address: Any, left: Any, vector: Any) -> None:
    _store(b, address, left, b.bitcast(vector, INTS))


# --- Words ---


@_operation(int64(int64))
def count_bits(b: Any, word: Any) -> Any:
    return b.ctpop(word)


@_operation(int64(int64, int64))
def load_word(b: Any, address: Any, left: Any) -> Any:
    return b.bitcast(_load(b, address, b.ashr(b.add(left, I64(7)), I64(3)), 8, WORD // 8), I64)


@_operation(types.UniTuple(int64, 4)(int64, int64, boolean, int32, int32))
def classify(b: Any, address: Any, left: Any, signed: Any, low: Any, high: Any) -> Any:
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


def _classify(b: Any, bits: Any, signed: bool, low: Any, high: Any) -> list[Any]:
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


def _store_flagged(b: Any, address: Any, left: Any, word: Any, vector: Any) -> None:
    prefetch(b, address, WORD * vector.type.element.width // 8)
    _store(b, address, left, b.select(_flags(b, word, WORD), vector, vector.type(None)))


@_operation(void(int64, int64, int64, int64, int64))
def copy_flagged(b: Any, target: Any, left: Any, word: Any, source: Any, itemsize: Any) -> None:
    """Copy the entries whose flag is set and zero the rest. Moving bits serves every dtype."""
    for size in (4, 2, 1, 8):
        with b.if_then(b.icmp_signed("==", itemsize, I64(size))):
            prefetch(b, source, WORD * size)
            _store_flagged(b, target, left, word, _load(b, source, left, 8 * size, WORD))


@_operation(void(int64, int64, int64, int64, float32))
def fill_flagged(b: Any, target: Any, left: Any, word: Any, signs: Any, magnitude: Any) -> None:
    """The same for floats of one `magnitude`, which are negative where `signs` flags them."""
    values = _repeated(b, b.bitcast(magnitude, I32), WORD)
    _store_flagged(b, target, left, word, b.or_(values, _sign_bits(b, signs, WORD)))


# --- Arithmetic ---

for _symbol, _name in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _operation(floats(floats, floats), _symbol)(
        lambda b, x, y, name=_name: getattr(b, name)(x, y, flags=["contract"])
    )


@_operation(floats(floats), abs)
def _absolute(b: Any, x: Any) -> Any:
    return _llvm(b, f"fabs.v{LANES}f32", FLOATS, x)


@_operation(int64(floats, floats), operator.lt)
def _less(b: Any, x: Any, y: Any) -> Any:
    return _word(b, b.fcmp_ordered("<", x, y))


@_operation(floats(float32))
def repeat(b: Any, value: Any) -> Any:
    return _repeated(b, value)


@_operation(floats(floats))
def first_repeated(b: Any, x: Any) -> Any:
    return _repeated(b, b.extract_element(x, I32(0)))


@_operation(floats(floats))
def inverse_root(b: Any, x: Any) -> Any:
    return b.fdiv(FLOATS(1), _llvm(b, f"sqrt.v{LANES}f32", FLOATS, x))


@_operation(floats(int64, floats, floats))
def where(b: Any, word: Any, flagged: Any, otherwise: Any) -> Any:
    return b.select(_flags(b, word), flagged, otherwise)


@_operation(floats(int64, floats))
def negate_flagged(b: Any, word: Any, x: Any) -> Any:
    return b.bitcast(b.xor(b.bitcast(x, INTS), _sign_bits(b, word)), FLOATS)


@_operation(float32(floats))
def total(b: Any, x: Any) -> Any:
    zero = FLOATS.element(0)
    result = _llvm(b, f"vector.reduce.fadd.v{LANES}f32", zero.type, zero, x)
    result.fastmath.add("reassoc")
    return result


# --- Stacks: as many vectors as there are damped directions, all held in registers ---

STACK = 9
stack = types.UniTuple(floats, STACK)


def _stack(b: Any, member: Callable[[int], Any]) -> Any:
    return cgutils.pack_array(b, [member(j) for j in range(STACK)])


def _add_product(b: Any, base: Any, x: Any, y: Any) -> Any:
    return _llvm(b, f"fmuladd.v{LANES}f32", FLOATS, x, y, base)


@_operation(stack(floats))
def stack_of(b: Any, x: Any) -> Any:
    return _stack(b, lambda _: x)


@_operation(stack(int64))
def load_stack(b: Any, address: Any) -> Any:
    return b.load(b.inttoptr(address, ir.ArrayType(FLOATS, STACK).as_pointer()), align=4)


@_operation(void(int64, stack))
def store_stack(b: Any, address: Any, xs: Any) -> None:
    b.store(xs, b.inttoptr(address, xs.type.as_pointer()), align=4)


@_operation(stack(stack, stack, floats))
def add_products(b: Any, bases: Any, xs: Any, y: Any) -> Any:
    return _stack(
        b, lambda j: _add_product(b, b.extract_value(bases, j), b.extract_value(xs, j), y)
    )


@_operation(floats(stack, stack))
def inner_product(b: Any, xs: Any, ys: Any) -> Any:
    result = FLOATS(None)
    for j in range(STACK):
        result = _add_product(b, result, b.extract_value(xs, j), b.extract_value(ys, j))
    return result


@_operation(types.UniTuple(stack, 2)(stack, int64))
def totals(b: Any, xs: Any, factors: Any) -> Any:
    """The total of each vector, repeated, and the same times the floats at `factors`."""
    sums = [total(b, b.extract_value(xs, j)) for j in range(STACK)]
    first = b.inttoptr(factors, FLOATS.element.as_pointer())
    scaled = [b.fmul(sums[j], b.load(b.gep(first, [I32(j)]))) for j in range(STACK)]
    stacks = [cgutils.pack_array(b, [_repeated(b, x) for x in row]) for row in (sums, scaled)]
    return cgutils.pack_array(b, stacks)
