"""Run under torchrun with two ranks: DDP and FSDP2 against one process on the joined batch."""

import copy
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import Conv1D, Interrupt, assert_equal
from torch import nn
from torch.distributed.checkpoint import state_dict as stock
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

import torchprune_ds as tds

dist.init_process_group("gloo")
RANK = dist.get_rank()
MESH = dist.init_device_mesh("cpu", (2,))
FULL = stock.StateDictOptions(full_state_dict=True)
INPUTS = torch.randn(6, 16, 7, generator=torch.Generator().manual_seed(0))
JOINED = [(x, x[:, :3].argmax(1)) for x in INPUTS]
LOCAL = [(x[RANK::2], y[RANK::2]) for x, y in JOINED]


def plain():
    return nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 11), nn.Tanh(), Conv1D(11, 3))


def build(amount, **options):
    return tds.double_score(tds.init_weights(plain(), 0), amount=amount, seed=0, **options)


def shard(model, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=MESH, **options)
    return model


def shard_the_root(model):
    return fully_shard(model, mesh=MESH)


def shard_and_offload(model):
    return shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False))


def by_hand(model, batches):
    for x, y in batches:
        model.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        with torch.no_grad():
            for scores in tds.score_parameters(model):
                scores -= 0.05 * scores.grad


def own_loop(model, batches, optimizer=None):
    with torch.no_grad():
        model(INPUTS[0])
    optimizer = optimizer or torch.optim.SGD(tds.score_parameters(model), 0.05)
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def with_fit(model, batches):
    before = tds.evaluate(model, batches)
    history = tds.fit(model, batches, epochs=2, validation=batches)
    return list(before) + history.loss + history.validation_loss + history.validation_accuracy


def check(wrap, amount, train):
    single, wrapped = build(amount), wrap(build(amount))
    start = tds.masks(single)
    torch.testing.assert_close(train(wrapped, LOCAL), train(single, JOINED), rtol=1e-4, atol=1e-4)
    masks = tds.masks(wrapped)
    assert not torch.equal(masks["0.weight"], start["0.weight"])
    everyone = [None, None]
    dist.all_gather_object(everyone, masks)
    torch.testing.assert_close(everyone, [tds.masks(single)] * 2)
    torch.testing.assert_close(tds.baked_state_dict(wrapped), tds.baked_state_dict(single))
    path = Path(sys.argv[1], f"{RANK}.ticket")
    tds.save_ticket(wrapped, path)
    torch.testing.assert_close(tds.load_ticket(plain(), path)(INPUTS[0]), single(INPUTS[0]))


for wrap in (nn.parallel.DistributedDataParallel, shard, shard_the_root, shard_and_offload):
    for amount in (None, 0.7):
        for train in (by_hand, own_loop, with_fit):
            check(wrap, amount, train)


def check_resuming(wrap, start):
    """Accumulation, clipping and steering agree with one process. Both checkpoints are exact."""
    options = {"epochs": 3, "accumulate": 2, "max_grad_norm": 0.1, "keep_best": True}
    single, whole, first, second = (
        build(None, start=start, keep_trainable="2.bias") for _ in range(4)
    )
    tds.fit(single, JOINED * 3, validation=JOINED, **options)
    tds.fit(wrap(whole), LOCAL * 3, validation=LOCAL, **options)
    assert tds.summary(whole).density < 1
    torch.testing.assert_close(tds.baked_state_dict(whole), tds.baked_state_dict(single))
    options["checkpoint"] = Path(sys.argv[1], f"{wrap.__name__}-{start}")
    with pytest.raises(KeyboardInterrupt):
        tds.fit(
            wrap(first), LOCAL * 3, validation=LOCAL, hooks=[Interrupt("after_step", 12)], **options
        )
    dist.barrier()
    tds.fit(wrap(second), LOCAL * 3, validation=LOCAL, **options)
    assert_equal(full_state(second), full_state(whole))

    models = [wrap(build(None, start=start)) for _ in range(2)]
    optimizers = [tds.make_optimizer(model, steps=12)[0] for model in models]
    own_loop(models[0], LOCAL, optimizers[0])
    state, optimizer_state = stock.get_state_dict(models[0], optimizers[0], options=FULL)
    given = copy.deepcopy({"model_state_dict": state, "optim_state_dict": optimizer_state})
    stock.set_state_dict(models[1], optimizers[1], **given, options=FULL)
    for model, optimizer in zip(models, optimizers, strict=True):
        own_loop(model, LOCAL, optimizer)
    assert_equal(*map(full_state, models))


def full_state(model):
    return stock.get_model_state_dict(model, options=FULL)


for wrap in (nn.parallel.DistributedDataParallel, shard):
    for start in ("random", "dense"):
        check_resuming(wrap, start)

# Accelerate builds the optimizer first, and hands it the sharded parameters afterwards.
single, sharded = build(0.7), build(0.7)
optimizers = [tds.make_optimizer(model, steps=6)[0] for model in (single, sharded)]
optimizers[1].param_groups[0]["params"] = tds.score_parameters(shard(sharded))
own_loop(single, JOINED, optimizers[0])
own_loop(sharded, LOCAL, optimizers[1])
assert_equal(tds.masks(sharded), tds.masks(single))

sharded = shard(build(None))
assert all(p.to_local().numel() < p.numel() for p in sharded.parameters()), "T is sharded too"
with pytest.raises(RuntimeError, match="baked_state_dict"):
    tds.remove(sharded)
with pytest.raises(ValueError, match="before calling fully_shard"):
    tds.double_score(shard(plain()))
with pytest.raises(TypeError, match="autocast"):
    shard(build(None), mp_policy=MixedPrecisionPolicy(torch.bfloat16))(INPUTS[0])


def shard_each_mask(model, **options):
    for module in model.modules():
        if isinstance(module, tds.DoubleScorePruning):
            fully_shard(module, mesh=MESH)
    return shard(model, **options)


# Float32 scores beside weights that train in bfloat16.
for options in ({"keep_trainable": "4"}, {"train_weights": True}):
    for amount in (None, 0.7):
        single, sharded = (build(amount, **options).bfloat16() for _ in range(2))
        halves = ([(x.bfloat16(), y) for x, y in batches] for batches in (JOINED, LOCAL))
        runs = map(with_fit, (single, shard_each_mask(sharded)), halves)
        # The losses. Rounding alone moves the accuracy of so few examples.
        torch.testing.assert_close(*(run[2:6] for run in runs), rtol=0, atol=0.05)
model = shard_each_mask(build(0.7), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
torch.testing.assert_close(model(INPUTS[0]), build(0.7).bfloat16()(INPUTS[0].bfloat16()))

# One rank's bad batch stops them all.
for wrap in (nn.parallel.DistributedDataParallel, shard):
    model, (x, y) = wrap(build(None)), LOCAL[0]
    with pytest.raises(RuntimeError, match="loss is NaN"):
        tds.fit(model, [(x * (torch.nan if RANK else 1), y)], epochs=1)
    torch.testing.assert_close(tds.masks(model), tds.masks(build(None)))

dist.barrier()
print("ok", flush=True)
# Gloo's threads sometimes abort while the interpreter shuts down.
os._exit(0)
