"""Shards that lie on the CPU while their mesh is elsewhere, as under FSDP2's CPU offload.

The tensors and the process group are torch's fakes, which track devices and need no accelerator.
"""

from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from torchprune_ds import sharding

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
mesh = dist.init_device_mesh("cpu", (2,))
with FakeTensorMode(), mock.patch.object(dist, "all_reduce"):
    scores = DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)])
    with mock.patch.object(type(mesh), "device_type", property(lambda _: "meta"), create=True):
        print(sharding.sum_over_shards(scores, torch.ones(9, 3)).device)
