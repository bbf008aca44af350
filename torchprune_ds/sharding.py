"""The little that differs when a model runs in several processes."""

import contextlib
import functools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .kernels import portable

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def is_sharded(tensor: Tensor) -> "TypeGuard[DTensor]":
    # The import is slow, and nothing can be sharded before someone has made it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 leaves whole copies in the root, which no optimizer must hold."""
    if fsdp := is_distributed() and sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def compute_device(tensor: Tensor) -> torch.device:
    """Where `tensor` is used. Under CPU offload, that is not where its shards are stored."""
    if is_sharded(tensor) and tensor.device.type != tensor.device_mesh.device_type:
        return torch.device(tensor.device_mesh.device_type)
    return tensor.device


def gathered(tensor: Tensor) -> Tensor:
    """The whole tensor. If it is sharded, every rank must make this call."""
    if not is_sharded(tensor):
        return tensor
    moved = tensor.to(compute_device(tensor))
    return moved.full_tensor().to(tensor.device)  # type: ignore[attr-defined]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of the tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def part_of(whole: Tensor, like: "DTensor") -> Tensor:
    """This rank's part of `whole`, were it sharded as `like` is."""
    return local(sharded_as(like, whole))


def sharded_as(like: "DTensor", whole: Tensor) -> "DTensor":
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def zeros_by_row(like: Tensor, shape: torch.Size) -> Tensor:
    """Zeros whose first axis is that of `like`, and is sharded as it is."""
    if not is_sharded(like):
        return like.new_zeros(shape)
    from torch.distributed.tensor import zeros

    mesh, placements = like.device_mesh, like.placements
    return zeros(shape, dtype=like.dtype, device_mesh=mesh, placements=placements).to(like.device)


def sum_over(groups: Sequence["dist.ProcessGroup"], device: torch.device, values: Tensor) -> Tensor:
    """The sum travels on `device`, and comes back to where `values` are."""
    if not groups:
        return values
    total = values.to(device, copy=True)
    for group in groups:
        dist.all_reduce(total, group=group)
    return total.to(values.device)


def sum_over_shards(like: Tensor, values: Tensor) -> Tensor:
    """Add up `values` over the ranks that hold the different parts of `like`."""
    if not is_sharded(like):
        return values
    axes = [axis for axis, placement in enumerate(like.placements) if not placement.is_replicate()]
    return sum_over(list(map(like.device_mesh.get_group, axes)), compute_device(like), values)


def split_sharded(scores: Sequence[Tensor], keep: int) -> Tensor:
    """``kernels.split`` for scores of which some are sharded. Only counts travel."""
    shards = [tensor for tensor in scores if is_sharded(tensor)]
    if len({(shard.device_mesh, shard.placements) for shard in shards}) > 1:
        raise RuntimeError(
            "tensors that share an amount must all be sharded over the same mesh; "
            "call fully_shard on the whole model, or exclude the others from double_score"
        )
    # The root's scores are whole during a forward pass, and must be counted once.
    parts = [
        local(s) if is_sharded(s) else part_of(s.detach().flatten(), shards[0]) for s in scores
    ]
    return portable.split(parts, keep, False, functools.partial(sum_over_shards, shards[0]))


class Ranks:
    """The processes that run a model together."""

    def __init__(self, model: nn.Module) -> None:
        reshard(model)
        wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        shard = next((p for p in model.parameters() if is_sharded(p)), None)
        self.sharded = shard is not None
        self.groups = [] if shard is None else shard.device_mesh.get_all_groups()
        if wrapper is not None:
            self.groups = [wrapper.process_group]
        self.device = compute_device(next(model.parameters(), torch.empty(0)))
        self.index, self.count = (dist.get_rank(), dist.get_world_size()) if self.groups else (0, 1)
        # For a backward pass whose gradients need not be averaged yet.
        self.without_sync: Any = contextlib.nullcontext if wrapper is None else wrapper.no_sync

    def collect(self, value: Any) -> list[Any]:
        """Each rank's `value`."""
        values = [value] * self.count
        if self.groups:
            dist.all_gather_object(values, value)
        return values

    def sum(self, values: list[float]) -> list[float]:
        if not self.groups:
            return values
        sums = torch.tensor(values, dtype=torch.float64, device="cpu")
        return sum_over(self.groups, self.device, sums).tolist()
