"""Masks against LoRA on distilgpt2: python tests/benchmarks/language.py SECTION ...

The corpus is Python's manual, from the standard library. Finished runs are kept in --out.
"""

import argparse
import copy
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from corpora import manual
from memory import status
from timing import duration, interleave, ratio, show

import torchprune_ds as tds
from torchprune_ds.experiments.runs import Runs, mean_and_spread

NAME, STEPS, BATCH, WINDOW = "distilbert/distilgpt2", 300, 2, 64
LORA_RATES = [1e-3, 3e-3, 1e-2]


@functools.cache
def windows(name, text):
    """Training, validation and test windows. The last two are 64 each, in runs from all over."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    rows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
    part = torch.arange(len(rows)) // 8 % (len(rows) // 64)
    return rows[part > 1], rows[part == 0][:64], rows[part == 1][:64]


def as_batches(rows, size, seed=None):
    if seed is not None:
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    return [{"input_ids": part, "labels": part} for part in rows.split(size)]


def prepared(method):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    if method == "masks":
        return tds.double_score(model, start="dense")
    options = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear", "fan_in_fan_out": True}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def trainer_for(method, model, folder, steps, seed=0, **options):
    settings = {"per_device_train_batch_size": BATCH, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, seed=seed, report_to=[], **settings, **options
    )
    data = [{"input_ids": row, "labels": row} for row in windows(NAME, manual())[0]]
    kind = tds.interop.Trainer if method == "masks" else transformers.Trainer
    trainer = kind(model, arguments, train_dataset=data)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def size_of(folder, pattern="*"):
    return sum(file.stat().st_size for file in Path(folder).glob(pattern) if file.is_file())


def adapt(method, steps, rate, seed):
    model, result = prepared(method), {}
    if steps:
        options = {} if rate is None else {"learning_rate": rate, "warmup_steps": 0.1}
        with tempfile.TemporaryDirectory() as folder:
            trainer = trainer_for(method, model, folder, steps, seed, **options)
            trainer.train()
            trainer.save_model()
            result["file"] = size_of(folder, "*.safetensors")
            result["checkpoint"] = size_of(Path(folder, f"checkpoint-{steps}"))
    for split, rows in zip(("validation", "test"), windows(NAME, manual())[1:], strict=True):
        result[split] = tds.evaluate(model, as_batches(rows, 8)).loss
    return result | {"entries": tds.summary(model).total.entries}


def row(method, steps, rate, seeds=3):
    settings = {"method": method, "steps": steps, "rate": rate}
    runs = [RUNS.get(adapt, **settings, seed=seed) for seed in range(seeds)]
    sizes = [f"{runs[0][key] / 1e6:.2f} MB" if steps else "" for key in ("file", "checkpoint")]
    loss = mean_and_spread([run["test"] for run in runs], ".3f")
    return [method if steps else "the base", steps, rate or "default", loss, *sizes]


HEADER = ["method", "steps", "rate", "test loss", "file", "checkpoint"]


def masks():
    rows = [row("masks", 0, None, 1), *(row("masks", n, None) for n in (1, 10, 30, STEPS))]
    run = RUNS.get(adapt, method="masks", steps=STEPS, rate=None, seed=0)
    show(
        f"A checkpoint takes {run['checkpoint'] / run['entries']:.2f} bytes an entry", HEADER, rows
    )


def lora():
    settings = {"method": "LoRA", "steps": STEPS, "seed": 0}
    losses = {rate: RUNS.get(adapt, **settings, rate=rate)["validation"] for rate in LORA_RATES}
    show(f"Validation losses: {losses}", HEADER, [row("LoRA", STEPS, min(losses, key=losses.get))])


def cost():
    """Ten steps of the Trainer a call, and the peak memory of a process that takes them."""
    calls = {
        method: functools.partial(ten_steps, method, prepared(method))
        for method in ("masks", "LoRA")
    }
    times, rows = interleave(calls, rounds=5), []
    for method in calls:
        peak = subprocess.run([sys.executable, __file__, "--peak", method], capture_output=True)
        megabytes = json.loads(peak.stdout.splitlines()[-1]) / 1e6
        step = duration([time / 10 for time in times[method]])
        rows.append([method, step, ratio(times, method, "LoRA"), f"{megabytes:.0f} MB"])
    show("Training", ["method", "a step", "over LoRA's", "peak memory"], rows)


def ten_steps(method, model):
    with tempfile.TemporaryDirectory() as folder:
        trainer_for(method, model, folder, 10, save_strategy="no").train()


def generation():
    dense = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    live = tds.double_score(copy.deepcopy(dense), start="dense", amount=0.05)
    with tempfile.TemporaryDirectory() as folder:
        tds.save_ticket(live, Path(folder, "ticket.safetensors"))
        models = {
            "dense": dense,
            "load_ticket": tds.load_ticket(type(dense).from_pretrained(NAME), folder),
            "from_ticket": tds.from_ticket(folder),
            "apply_masks": tds.apply_masks(type(dense).from_pretrained(NAME), tds.masks(live)),
        }
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    prompt = windows(NAME, manual())[2][:1, :16]
    times = interleave(
        {k: functools.partial(m.generate, prompt, **options) for k, m in models.items()}
    )
    rows = [[name, duration(times[name]), ratio(times, name, "dense")] for name in models]
    show("Generating 32 tokens", ["model", "time", "over dense"], rows)


SECTIONS = {"masks": masks, "lora": lora, "cost": cost, "generation": generation}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--out", default="results")
    parser.add_argument("--peak", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.peak:
        ten_steps(args.peak, prepared(args.peak))
        print(status("VmHWM"))
    for section in args.sections:
        RUNS = Runs(Path(args.out), "language")
        SECTIONS[section]()
