"""Run under torchrun with two ranks: compress under DDP and FSDP2 against one process."""

import os

import torch
import torch.distributed as dist
from support import Conv1D, assert_equal, small_cnn
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torchprune_ds as tds

dist.init_process_group("gloo")
RANK, MESH = dist.get_rank(), dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)
JOINED = list(torch.randn(6, 64, 7))
LOCAL = [x[RANK::2] for x in JOINED]


def plain():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 11), nn.Tanh(), Conv1D(11, 3))


def shard(model):
    for module in (model[0], model):
        fully_shard(module, mesh=MESH)


def compressed(model, batches, **options):
    reports = []
    # KL is a mean over the examples, so the ranks together match the joined batch.
    options |= {"steps": 25, "outputs": "logits", "report": reports.append, "progress": False}
    tds.compress(model, batches[1:], 0.8, held_out=batches[:1], **options)
    return reports[0][:2], dict(tds.baked_state_dict(model))


for options in ({}, {"train_weights": True}):
    expected = (end, start), _ = compressed(plain(), JOINED, **options)
    assert end < start
    for actual in (
        compressed(DistributedDataParallel(plain()), LOCAL, **options),
        compressed(plain(), LOCAL, shard=shard, **options),
    ):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)

# Though one rank has a batch more, all end with the same model and BatchNorm statistics.
for wrap, options in ((DistributedDataParallel, {}), (lambda model: model, {"shard": shard})):
    model, states = small_cnn(), [None, None]
    for x in torch.randn(40, 16, 2, 5, 5):
        model(x)
    dense_variance, model = model[1].running_var.clone(), wrap(model)
    batches = torch.randn(2, 41, 32, 2, 5, 5)[RANK, : 40 + RANK]
    tds.compress(model, batches, 0.9, steps=60, train_weights=True, progress=False, **options)
    dist.all_gather_object(states, dict(tds.baked_state_dict(model)))
    assert_equal(*states)
    assert not states[0]["1.running_var"].equal(dense_variance)

dist.barrier()
print("ok", flush=True)
# Gloo's threads sometimes abort while the interpreter shuts down.
os._exit(0)
