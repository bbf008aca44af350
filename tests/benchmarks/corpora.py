"""The text that the language benchmarks share, and running one of them in a process of its own."""

import multiprocessing
import pydoc_data.topics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from torchprune_ds.experiments.language import perplexity
from torchprune_ds.experiments.text import read_documents, token_windows

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M"}
WINDOW, BATCH = 256, 2
# The calibration windows come from the first 200,000 tokens, and the validation ones from the rest.
POOL = 200_000 // WINDOW


def manual():
    """Python's manual. Each paragraph comes once, as the topics repeat one another."""
    topics = pydoc_data.topics.topics.values()
    paragraphs = dict.fromkeys(" ".join(p.split()) for t in topics for p in t.split("\n\n"))
    return "\n\n".join(paragraphs)


class Corpus:
    def __init__(self, model, folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[model])

        def windows(documents):
            return token_windows(documents, tokenizer, WINDOW, 10**6)

        def spread(rows, count):
            return rows[:: len(rows) // count][:count]

        rows, test = (
            windows(read_documents(Path(folder, f"{n}.txt"))) for n in ("calibration", "test")
        )
        self.pool = rows[:POOL]
        self.splits = {
            "validation": spread(rows[POOL:], 16),
            "test": spread(test, 48),
            "manual": spread(windows([manual()]), 16),
        }

    def batches(self, tokens, seed):
        order = torch.randperm(POOL, generator=torch.Generator().manual_seed(seed))
        return [{"input_ids": rows} for rows in self.pool[order[: tokens // WINDOW]].split(BATCH)]

    def perplexities(self, model, splits=("test", "manual")):
        return {name: perplexity(model, self.splits[name]) for name in splits}


def load(model):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_flush_denormal(True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(MODELS[model], dtype=torch.float32)
    # Read the weights in now, or they would count as the method's memory.
    for parameter in loaded.parameters():
        parameter.data = parameter.data.clone()
    return loaded


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
