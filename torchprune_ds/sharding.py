"""The little that differs when a model runs in several processes."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .kernels import portable


def is_sharded(tensor: Tensor) -> bool:
    # The import is slow, and nothing can be sharded before someone has made it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. If it is sharded, every rank must make this call."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> Tensor:
    """This rank's part of the tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sum_over_shards(like: Any, values: Tensor) -> Tensor:
    """Add up `values` over the ranks that hold the different parts of `like`."""
    if not is_sharded(like):
        return values
    from torch.distributed.tensor import DTensor, Partial, Replicate

    partial = [Replicate() if p.is_replicate() else Partial() for p in like.placements]
    return DTensor.from_local(values, like.device_mesh, partial).full_tensor()


def split_sharded_top_k(scores: Sequence[Any], keep: int) -> Tensor:
    """``kernels.split_top_k`` for sharded scores. Only counts travel between the ranks."""
    layouts = {(s.device_mesh, s.placements) if is_sharded(s) else None for s in scores}
    if len(layouts) > 1:
        raise RuntimeError(
            "tensors that share an amount must all be sharded over the same mesh; "
            "call fully_shard on the whole model, or exclude the others from double_score"
        )
    total = functools.partial(sum_over_shards, scores[0])
    return portable.split_top_k(list(map(local, scores)), keep, False, total)


def is_first_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def sum_over_ranks(model: nn.Module, values: list[float]) -> list[float]:
    """Add up `values` over the processes that run `model` together."""
    wrapper = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    shard: Any = next(filter(is_sharded, model.parameters()), None)
    if wrapper is None and shard is None:
        return values
    groups = shard.device_mesh.get_all_groups() if wrapper is None else [wrapper.process_group]
    sums = torch.tensor(values, dtype=torch.float64, device=next(model.parameters()).device)
    for group in groups:
        dist.all_reduce(sums, group=group)
    return sums.tolist()
