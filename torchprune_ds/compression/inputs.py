"""The Gram matrix XᵀX of each weight's inputs, which is all that a layer's error depends on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from ..model.axes import axes_of
from ..model.targets import Site, Target
from ..sharding import Ranks, is_sharded, reshard, sum_over
from ..training.calls import Call

# More inputs than this improve an estimate by little.
ENOUGH_ROWS = 2**14
ENOUGH_ROWS_PER_COLUMN = 8
# A convolution takes about so many patches from a batch, so that they come from many batches.
PATCHES = 2**12
# Of a Gram matrix this wide, and this many times its weight's size, only the diagonal is kept.
WIDE = 4096
OVERSIZE = 8

CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
CONVOLUTION_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
PRODUCTS = torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__


def gram_matrices(
    model: nn.Module,
    targets: list[Target],
    calls: Iterable[Call],
    ranks: Ranks,
    diagonal: bool = False,
    stop_early: bool = True,
) -> list[Tensor | None]:
    """For each target, (groups, inputs, inputs), or the diagonals alone as (groups, inputs).

    It is None if no linear layer, convolution or matrix product was seen to use the weight.
    """
    recorder = _Recorder(targets, diagonal, stop_early)
    for call in calls:
        recorder.call = call
        # The cache lets a parametrized weight be recognised.
        with torch.no_grad(), parametrize.cached(), recorder:
            call.run(model, ranks.device)
        if not ranks.sum([len(recorder.wanting)])[0]:
            break
    reshard(model)
    grams: list[Tensor | None] = []
    for place, target in enumerate(targets):
        gram = recorder.sums.pop(place, None)
        # An expert may have had tokens on some ranks only.
        if shape := max(ranks.collect(() if gram is None else tuple(gram.shape))):
            gram = torch.zeros(shape, device=ranks.device) if gram is None else gram
            gram = sum_over(ranks.groups, ranks.device, gram)
            if not gram.sum().isfinite():
                raise ValueError(f"an input of {target.name} is NaN or infinite; check the data")
        grams.append(gram)
    return grams


class _Recorder(TorchFunctionMode):
    """It watches functions and not modules, since many layers use a weight that another owns."""

    call: Call

    def __init__(self, targets: list[Target], diagonal: bool, stop_early: bool) -> None:
        super().__init__()
        self.diagonal, self.stop_early = diagonal, stop_early
        self.sites: dict[int, list[tuple[int, Site]]] = defaultdict(list)
        for place, target in enumerate(targets):
            self.sites[target.site.weight.numel()] += [(place, site) for site in target.sites]
        self.sums: dict[int, Tensor] = {}
        self.rows = [0] * len(targets)
        self.wanting: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            named = dict(zip(("input", "weight"), args, strict=False)) | kwargs
            self._product(named["input"], named["weight"], 1)
        elif func is torch.addmm and len(args) == 3:
            self._product(args[1], args[2], 0)
        elif func in PRODUCTS and len(args) == 2:
            self._product(args[0], args[1], 0)
        elif func in CONVOLUTIONS:
            given = dict(zip(("input", "weight", *CONVOLUTION_DEFAULTS), args, strict=False))
            self._convolution(**CONVOLUTION_DEFAULTS | given | kwargs)
        elif func is functional.multi_head_attention_forward:
            self._attention(func, args, kwargs)
        return func(*args, **kwargs)

    def _place_of(self, weight: Tensor, input_axis: int) -> int | None:
        """The target that `weight` is, or is the transpose of, if it wants more inputs."""
        for place, site in self.sites.get(weight.numel(), ()):
            # Read now, because FSDP puts other tensors in place for each call.
            own = getattr(site.module, site.attribute)
            if own.dim() == weight.dim() and not is_sharded(own) and _starts_alike(own, weight):
                axis = axes_of(site).input
                is_wanted = place in self.wanting or not self.rows[place]
                ours, theirs = (own.shape[axis], own.stride(axis)), weight.stride(input_axis)
                return place if is_wanted and ours == (weight.shape[input_axis], theirs) else None
        return None

    def _product(self, inputs: Tensor, weight: Tensor, input_axis: int) -> None:
        if weight.dim() == 2 and (place := self._place_of(weight, input_axis)) is not None:
            rows = self.call.without_padding(inputs).reshape(1, -1, inputs.shape[-1])
            self._add(place, rows, weight.numel())

    def _convolution(self, input: Tensor, weight: Tensor, groups: int, **options: Any) -> None:
        if (place := self._place_of(weight, 1)) is not None:
            images = input.reshape(-1, *input.shape[1 - weight.dim() :])
            if self.stop_early:
                images = images[: math.ceil(PATCHES / images.shape[2:].numel())]
            del options["bias"]
            patches = _patches(images, weight.shape[2:], **options)
            self._add(place, patches.unflatten(1, (groups, -1)).transpose(0, 1), weight.numel())

    def _attention(self, attend: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Its sequences come position first. An identity shows what the last projection gets."""
        queries, packed, last = args[0], args[5], args[11]
        if packed is not None:
            self._product(queries.movedim(0, -2), packed, 1)
        if self._place_of(last, 1) is not None:
            identity = torch.eye(len(last), dtype=last.dtype, device=last.device)
            mixed, _ = attend(*args[:11], identity, None, *args[13:], **kwargs)
            self._product(mixed.movedim(0, -2), last, 1)

    def _add(self, place: int, rows: Tensor, entries: int) -> None:
        rows = rows.float()
        groups, count, width = rows.shape
        is_oversize = width > WIDE and groups * width**2 > OVERSIZE * entries
        shape = (groups, width) if self.diagonal or is_oversize else (groups, width, width)
        if place not in self.sums:
            self.sums[place] = rows.new_zeros(shape)
        if len(shape) == 2:
            self.sums[place] += rows.square().sum(1)
        else:
            self.sums[place].baddbmm_(rows.mT, rows)
        self.rows[place] += count
        enough = self.rows[place] >= max(ENOUGH_ROWS, ENOUGH_ROWS_PER_COLUMN * width)
        (self.wanting.discard if enough and self.stop_early else self.wanting.add)(place)


def _starts_alike(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr()


def _patches(
    images: Tensor, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> Tensor:
    """What a convolution of any dimension multiplies, as (positions, channels × taps)."""

    def by_axis(value: Any) -> list[int]:
        return torch.tensor(value, device="cpu").expand(len(kernel)).tolist()

    gaps = by_axis(dilation)
    spans = [gap * (size - 1) + 1 for gap, size in zip(gaps, kernel, strict=True)]
    if padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [(side, side) for side in by_axis(0 if padding == "valid" else padding)]
    windows = functional.pad(images, [side for pair in reversed(sides) for side in pair])
    for axis, (span, step, gap) in enumerate(zip(spans, by_axis(stride), gaps, strict=True), 2):
        windows = windows.unfold(axis, span, step)[..., ::gap]
    return windows.movedim(1, 1 + len(kernel)).flatten(0, len(kernel)).flatten(1)
