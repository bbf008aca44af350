"""Vectors of 16 floats for Numba, whose own vectoriser neither prefetches nor makes bit masks.

An operation on memory takes an address and the number of entries left there, and touches at most
16 of them. A flag for each of 16 entries is one integer, a *word*, with the first in its lowest
bit. LLVM lowers all of this to whatever the CPU has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import boolean, float32, int32, int64, types, void
from numba.core import cgutils
from numba.core.typing.templates import infer_global, make_concrete_template
from numba.extending import lower_builtin, models, register_model

LANES = 16
PREFETCH_BYTES = 4096
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
FLAGS, INTS, FLOATS = (ir.VectorType(kind, LANES) for kind in (I1, I32, ir.FloatType()))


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


def _repeated(b: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(None)
    return b.shuffle_vector(b.insert_element(empty, value, I32(0)), empty, INTS(None))


def _flags(b: Any, word: Any) -> Any:
    return b.bitcast(b.trunc(word, I16), FLAGS)


def _word(b: Any, flags: Any) -> Any:
    return b.zext(b.bitcast(flags, I16), I64)


# --- Words ---


@_operation(int64(int64))
def count_bits(b: Any, word: Any) -> Any:
    return b.ctpop(word)


@_operation(int64(int64))
def first_lanes(b: Any, left: Any) -> Any:
    """The word of the entries that exist."""
    partial = b.sub(b.shl(I64(1), left), I64(1))
    return b.select(b.icmp_signed("<", left, I64(LANES)), partial, I64((1 << LANES) - 1))


# --- Memory ---


@_operation(types.voidptr(int64))
def pointer(b: Any, address: Any) -> Any:
    return b.inttoptr(address, cgutils.voidptr_t)


@_operation(void(int64))
def prefetch(b: Any, address: Any) -> None:
    """Asking a page ahead halves the time for a tensor that is not in the cache."""
    _llvm(b, "prefetch.p0", ir.VoidType(), pointer(b, address), I32(0), I32(3), I32(1))


def _load(b: Any, address: Any, left: Any, bits: int) -> Any:
    kind = ir.VectorType(ir.IntType(bits), LANES)
    source, result = b.inttoptr(address, kind.as_pointer()), cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", left, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            b.store(b.load(source, align=1), result)
        with partial:
            name, flags = f"masked.load.v{LANES}i{bits}.p0", _flags(b, first_lanes(b, left))
            b.store(_llvm(b, name, kind, source, I32(1), flags, kind(None)), result)
    return b.load(result)


def _store(b: Any, address: Any, left: Any, vector: Any) -> None:
    bits, target = vector.type.element.width, b.inttoptr(address, vector.type.as_pointer())
    with b.if_else(b.icmp_signed(">=", left, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            b.store(vector, target, align=1)
        with partial:
            name, flags = f"masked.store.v{LANES}i{bits}.p0", _flags(b, first_lanes(b, left))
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


@_operation(void(int64, int64, int64, int64, int64))
def copy_flagged(b: Any, source: Any, target: Any, left: Any, word: Any, itemsize: Any) -> None:
    """Copy the entries whose flag is set and zero the rest. Moving bits serves every dtype."""
    for size in (4, 2, 1, 8):
        with b.if_then(b.icmp_signed("==", itemsize, I64(size))):
            vector = _load(b, source, left, 8 * size)
            _store(b, target, left, b.select(_flags(b, word), vector, vector.type(None)))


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
    return where(b, word, b.fneg(x), x)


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


# --- Keys: integers that sort as floats do, whether or not the CPU flushes denormals ---


@_operation(int64(floats, boolean, int32))
def keys_above(b: Any, x: Any, signed: Any, bound: Any) -> Any:
    """Which keys exceed `bound`. A key is the bits of the magnitude, with the sign if `signed`."""
    bits = b.bitcast(x, INTS)
    magnitude = b.and_(bits, INTS(MAGNITUDE))
    negative = b.icmp_signed("<", b.select(signed, bits, magnitude), INTS(0))
    keys = b.select(negative, b.neg(magnitude), magnitude)
    return _word(b, b.icmp_signed(">", keys, _repeated(b, bound)))
