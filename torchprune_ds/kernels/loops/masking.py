"""Numba loops that apply the bits of a selection, to the weights and to their gradient."""

from . import entry
from .parallel import Team, share_of, threaded
from .simd import WORD, copy_flagged, load_word, multiply_flagged


@threaded
def _keep(values: int, bits: int, out: int, itemsize: int, size: int, team: Team) -> None:
    first, stop = share_of(size, WORD, team)
    for start in range(first, stop, WORD):
        word, offset = load_word(bits + (start >> 3), size - start), itemsize * start
        copy_flagged(out + offset, size - start, word, values + offset, itemsize)


@entry
def keep_bits(values: int, bits: int, out: int, itemsize: int, size: int, threads: int) -> None:
    """Copy to `out` the entries whose bit is set, and zero the rest."""
    _keep((values, bits, out, itemsize, size), threads)


@threaded
def _multiply(x: int, y: int, signs: int, out: int, itemsize: int, size: int, team: Team) -> None:
    first, stop = share_of(size, WORD, team)
    for start in range(first, stop, WORD):
        word, offset = load_word(signs + (start >> 3), size - start), itemsize * start
        multiply_flagged(out + 4 * start, size - start, word, x + offset, y + offset, itemsize)


@entry
def multiply(x: int, y: int, signs: int, out: int, itemsize: int, size: int, threads: int) -> None:
    """Write ``x * y`` to `out` in float32, negated where a bit at `signs` is set."""
    _multiply((x, y, signs, out, itemsize, size), threads)
