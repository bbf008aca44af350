"""Whether the default rate harms a trained model: python tests/benchmarks/rates.py [FAMILY ...]

Each model is good at its task already, so there is little to gain and much to lose.
"""

import argparse
import copy
import functools
import re
import sysconfig
from pathlib import Path

import timm
import torch
import transformers
from language import as_batches, manual, windows
from pretrained import ImageTask
from timing import show

import torchprune_ds as tds
from torchprune_ds.experiments import mlp
from torchprune_ds.experiments.runs import Runs

SHORT, LONG = (0, 1, 10, 30, 100), (1000, 10_000)


def tuned_on_images(build, steps, rate):
    """Fine-tuned in full on FashionMNIST, which the masks then train on too."""
    model, task = build(), ImageTask(ARGS.data_dir)
    tds.fit(model, task.splits(1)[0], epochs=1, steps_per_epoch=steps, lr=rate, progress=False)
    train, _, test = task.splits(0)
    return model, train, test


def pretrained_on_images(name, rate, **options):
    build = functools.partial(timm.create_model, name, pretrained=True, num_classes=10, **options)
    return tuned_on_images(build, 200, rate)


def masked_words(name="distilbert/distilbert-base-uncased"):
    def hide(batch):
        hidden = torch.rand(batch["labels"].shape) < 0.15
        tokens = batch["labels"].masked_fill(hidden, tokenizer.mask_token_id)
        return {"input_ids": tokens, "labels": batch["labels"].masked_fill(~hidden, -100)}

    tokenizer, (train, _, test) = (
        transformers.AutoTokenizer.from_pretrained(name),
        windows(name, manual()),
    )
    splits = (list(map(hide, part)) for part in (as_batches(train, 2, 0), as_batches(test, 8)))
    return transformers.AutoModelForMaskedLM.from_pretrained(name), *splits


def next_words(name, text):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    train, _, test = windows(name, text)
    return model, as_batches(train, 2, 0), as_batches(test, 8)


def library_source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(file.read_text("utf-8") for file in files)


def translation(name="google-t5/t5-small"):
    """The targets are model-labelled: its own translations of the manual's short sentences."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z ,]{30,90}\.", manual())))[:320]
    batches = []
    for start in range(0, len(sentences), 4):
        texts = [f"translate English to German: {text}" for text in sentences[start : start + 4]]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        labels = model.generate(**inputs, max_new_tokens=32)[:, 1:]
        batches.append({**inputs, "labels": labels.masked_fill(labels == 0, -100)})
    return model, batches[16:], batches[:16]


FAMILIES = {
    "MLP": (lambda: tuned_on_images(lambda: mlp(3072, 128, 128, 10), 5000, 1e-3), SHORT + LONG),
    "ResNet-18": (lambda: pretrained_on_images("resnet18.a1_in1k", 3e-3), SHORT),
    "DistilBERT": (masked_words, SHORT),
    "Pythia-14M": (lambda: next_words("EleutherAI/pythia-14m", library_source()), SHORT + LONG),
    "T5-small": (translation, SHORT),
    "SmolLM2-135M": (lambda: next_words("HuggingFaceTB/SmolLM2-135M", manual()), SHORT),
}


@functools.lru_cache(maxsize=1)
def task_of(family):
    return FAMILIES[family][0]()


def held_out_loss(family, steps):
    base, train, test = task_of(family)
    model = tds.double_score(copy.deepcopy(base), start="dense")
    if steps:
        tds.fit(model, train, epochs=1, steps_per_epoch=steps, progress=False)
    return tds.evaluate(model, test).loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, help=", ".join(FAMILIES))
    parser.add_argument("--data-dir", default="data")
    parser.add_argument("--out", default="results")
    ARGS = parser.parse_args()
    torch.set_flush_denormal(True)
    runs, rows = Runs(Path(ARGS.out), "rates"), []
    for family in ARGS.families:
        losses = [runs.get(held_out_loss, family=family, steps=n) for n in FAMILIES[family][1]]
        rows.append([family, *(f"{loss:.3f}" for loss in losses)])
    show("Held-out loss after so many steps", ["model", *map(str, SHORT + LONG)], rows)
