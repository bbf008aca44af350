"""Running a loop on torch's OpenMP threads.

Numba's ``prange`` starts a pool of its own choosing, which may compete with torch's, and which
kills a forked child.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import int64, types, void
from numba.core import cgutils
from numba.extending import intrinsic

from ..threads import OPENMP
from . import inner
from .simd import I32, I64

# A thread's index, and the number of threads.
Team = tuple[int, int]

# Cached code is linked by these names. A missing function is never called, but needs an address.
for _name, _address in OPENMP.items():
    binding.add_symbol(f"torchprune_ds_{_name}", _address or 1)


def _openmp(b: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(b.module, kind, f"torchprune_ds_{name}")
    return b.call(function, arguments)


def threaded(loop: Callable[..., None]) -> Callable[[tuple[Any, ...], int], None]:
    """``threaded(loop)(arguments, threads)`` calls ``loop(*arguments, team)`` on each thread.

    The loop must not raise. OpenMP may grant fewer threads than were asked for.
    """
    part = inner(loop)

    @intrinsic
    def run(_: Any, arguments: Any, threads: Any) -> Any:
        kinds = (*map(types.unliteral, arguments), types.UniTuple(int64, 2))
        part.compile(kinds)
        compiled = part.overloads[kinds]

        def emit(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> None:
            def call(b: ir.IRBuilder, packed: ir.Value, team: list[ir.Value]) -> None:
                function = context.declare_function(b.module, compiled.fndesc)
                given = [*cgutils.unpack_tuple(b, packed), cgutils.pack_array(b, team)]
                context.call_conv.call_function(b, function, void, kinds, given)

            context.add_linking_libs([compiled.library])
            shared = cgutils.alloca_once_value(b, values[0])
            kind = ir.FunctionType(ir.VoidType(), [shared.type])
            worker = ir.Function(b.module, kind, b.module.get_unique_name("worker"))
            worker.linkage = "internal"
            inside = ir.IRBuilder(worker.append_basic_block())
            team = (_openmp(inside, f"omp_get_{n}", I32) for n in ("thread_num", "num_threads"))
            call(inside, inside.load(worker.args[0]), [inside.sext(n, I64) for n in team])
            inside.ret_void()
            with b.if_else(b.icmp_signed(">", values[1], I64(1))) as (several, alone):
                with several:
                    count = b.trunc(values[1], I32)
                    _openmp(b, "GOMP_parallel", ir.VoidType(), worker, shared, count, I32(0))
                with alone:
                    call(b, values[0], [I64(0), I64(1)])

        return void(arguments, int64), emit

    return run


@inner
def share_of(size: int, unit: int, team: Team) -> tuple[int, int]:
    """The first of `size` items in a thread's share, a multiple of `unit`, and the end of it."""
    units, (index, threads) = (size + unit - 1) // unit, team
    return unit * (units * index // threads), min(unit * (units * (index + 1) // threads), size)
