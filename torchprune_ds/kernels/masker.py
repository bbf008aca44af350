"""Masking a CPU tensor step after step, with little Python between the loops."""

import functools

import numpy as np
import torch
from torch import Tensor

from ..torch_internals import address_of, metadata_guard, readable_address
from . import frozen, portable
from .loops import Array, masking, ranking
from .loops.masking import Source
from .loops.scanning import MAX_SPAN
from .loops.simd import WORD
from .memory import RECYCLED, Recycler, keep_freed_memory
from .threads import threads_for

# The number of channels and of pixels, where the channels lie last in memory.
Layout = tuple[int, int]
CONTIGUOUS = (1, 1)
# Weights of one magnitude at one bit each, and the array that holds those bits.
Signs = tuple[Source, Array]
# From this many entries on, it pays to remember facts about the frozen tensors.
LARGE = 1 << 15
FREED = "the storage of a masked tensor or of its scores has been freed"
READABLE = torch.float32, torch.bfloat16


@functools.lru_cache(maxsize=1 << 14)
def hint_at(address: int, size: int) -> Array:
    """Where the threshold of the scores at this address last was. Verified at every use."""
    return np.array([0, -1])


def layout_of(tensor: Tensor) -> Layout | None:
    """The order in which a loop over memory meets the entries, or None if it cannot."""
    if tensor.is_contiguous():
        return CONTIGUOUS
    last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    if tensor.is_contiguous(memory_format=last) and tensor.numel() < MAX_SPAN:
        return tensor.shape[1], tensor.shape[2:].numel()
    return None


def dense(tensor: Tensor) -> Tensor:
    return tensor if layout_of(tensor) else tensor.contiguous()


def _pack_signs(address: int, size: int) -> Signs | None:
    # A read of the last signs goes a few bytes past them.
    words = np.empty(size // WORD + 2, np.int64)
    magnitude = masking.pack_signs(address, size, words)
    return ((words.ctypes.data, 0, magnitude), words) if magnitude else None


def signs_of(weight: Tensor) -> Signs | None:
    """The weights that ``init_weights`` draws need not be read at every step."""
    size = weight.numel()
    if size < LARGE or weight.dtype is not torch.float32 or weight.requires_grad:
        return None
    return frozen.known(weight, readable_address(weight), size, _pack_signs)


def source_of(tensor: Tensor) -> Source:
    return readable_address(tensor), tensor.element_size(), 0.0


def readable(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor`, or a copy in the image of `like` if the loops cannot read the two side by side."""
    alike = tensor.shape == like.shape and layout_of(tensor) == layout_of(like)
    if alike and tensor.dtype in READABLE and address_of(tensor):
        return tensor
    return torch.empty_like(like).copy_(tensor)


class Masker:
    """Masks tensors like the given ones, which are dense and lie alike. It keeps no values.

    Python costs more than the loops do on a small tensor, so what can be decided once is.
    """

    def __init__(self, weight: Tensor, scores: Tensor, *rivals: Tensor, layout: Layout) -> None:
        self.fits, self.arity = metadata_guard(weight, scores, *rivals), 2 + len(rivals)
        self.fits_gradient = metadata_guard()
        self.size, self.itemsize, self.layout = scores.numel(), weight.element_size(), layout
        self.geometry = scores.shape, scores.stride()
        self.bits_shape = 2, (self.size + WORD - 1) // WORD * 8
        self.large, self.recycles = self.size >= LARGE, self.size >= RECYCLED
        self.hint = hint_at(readable_address(scores), self.size)
        if self.large:
            keep_freed_memory()

    def mask(
        self,
        weight: Tensor,
        scores: Tensor,
        competitors: Tensor | None,
        keep: int,
        signed: bool,
        recycler: Recycler | None,
    ) -> tuple[Tensor, Array, Signs | None]:
        """The masked weight, the bits that its gradients need, and the weight's signs."""
        size, address = self.size, readable_address(scores)
        rivals = 0 if competitors is None else readable_address(competitors)
        threads, signs, ascending = 1, None, False
        if self.large:
            threads, signs = threads_for(size), signs_of(weight)
            if competitors is not None:
                ascending = bool(frozen.known(competitors, rivals, size, ranking.ascends))
        out = (recycler or torch).empty_like(weight)
        values = signs[0] if signs else (readable_address(weight), self.itemsize, 0.0)
        if not (values[0] and address and (rivals or competitors is None)):
            raise RuntimeError(FREED)
        addresses, bits = (address, rivals, out.data_ptr()), np.empty(self.bits_shape, np.uint8)
        if not ranking.keep_top_k(
            values, addresses, bits, size, keep, signed, ascending, self.layout, self.hint, threads
        ):
            raise RuntimeError(portable.NOT_FINITE)
        return out, bits, signs

    def weight_gradient(self, grad: Tensor, bits: Array) -> Tensor:
        if layout_of(grad) != self.layout:
            grad = grad.new_empty_strided(*self.geometry).copy_(grad)
        return keep_bits(grad, bits[0], None)

    def unpacked(self, bits: Array) -> Tensor:
        flat = portable.unpack_bits(torch.from_numpy(bits[0]), torch.Size([self.size]))
        return flat.as_strided(*self.geometry)

    def score_gradient(
        self,
        grad: Tensor,
        weight: Tensor,
        bits: Array,
        signs: Signs | None,
        recycler: Recycler | None,
        spare: bool,
    ) -> Tensor:
        """If `grad` is `spare`, the result takes its place while that is still in the cache."""
        if not self.fits_gradient(grad, weight):
            given, like = (
                (grad, weight),
                grad.new_empty_strided(*self.geometry, dtype=torch.float32),
            )
            grad, weight = readable(grad, like), readable(weight, like)
            spare = spare or grad is not given[0]
            if grad is given[0] and weight is given[1]:
                self.fits_gradient = metadata_guard(grad, weight)
        slopes, weights = source_of(grad), signs[0] if signs else source_of(weight)
        if not weights[0]:
            raise RuntimeError(FREED)
        if spare and grad.dtype is torch.float32:
            out = recycler.adopt(grad) if recycler else grad
        else:
            out = (recycler or torch).empty_like(grad, dtype=torch.float32)
        size = self.size
        masking.score_gradient(slopes, weights, bits, out.data_ptr(), size, threads_for(size))
        return out


def masker_for(weight: Tensor, scores: Tensor, *rivals: Tensor) -> Masker | None:
    """None if a tensor would have to be copied."""
    layout = layout_of(scores)
    # Only the values of the competitors matter, and not their order.
    if layout and layout_of(weight) == layout and all(map(layout_of, rivals)):
        return Masker(weight, scores, *rivals, layout=layout)
    return None


def keep_bits(values: Tensor, bits: Array, recycler: Recycler | None) -> Tensor:
    """`values` must be dense, and `bits` in the order of its memory."""
    size, signs = values.numel(), signs_of(values)
    out = recycler.empty_like(values) if recycler and size >= RECYCLED else torch.empty_like(values)
    source = signs[0] if signs else source_of(values)
    masking.keep_bits(source, bits, out.data_ptr(), size, threads_for(size))
    return out
