"""Run under torchrun with two ranks: our Trainer saves a ticket, and resumes exactly."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from support import assert_equal, tiny_gpt2

import torchprune_ds as tds

FOLDER, ROWS = Path(sys.argv[1]), torch.arange(128).view(32, 4) ** 2 % 7


def run(checkpoint):
    torch.manual_seed(0)
    model = tds.double_score(tds.init_weights(tiny_gpt2(), 0), amount=0.5)
    settings = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(FOLDER, use_cpu=True, ddp_backend="gloo", **settings)
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    trainer = tds.interop.Trainer(model, arguments, train_dataset=data)
    trainer.train(checkpoint)
    assert trainer.args.world_size == 2
    trainer.save_model()
    dist.barrier()
    return tds.baked_state_dict(model)


whole = run(None)
assert_equal(run(str(FOLDER / "checkpoint-3")), whole)
assert_equal(tds.from_ticket(FOLDER).state_dict(), whole)
dist.barrier()
print("ok", flush=True)
# Gloo's threads sometimes abort while the interpreter shuts down.
os._exit(0)
