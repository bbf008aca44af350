"""compress against Wanda and SparseGPT: python tests/benchmarks/compression.py WIKITEXT SECTION ...

WIKITEXT is a folder with WikiText-2's validation split as calibration.txt, and its raw test split
as test.txt. Finished runs are kept in --out, and several processes may share the work.
"""

import argparse
from pathlib import Path

import torch
import transformers
from corpora import MODELS, Corpus, in_new_process, load
from memory import measure
from timing import show

import torchprune_ds as tds
from torchprune_ds.experiments.runs import Runs

WORK = {"0.5": {"amount": 0.5}, "0.7": {"amount": 0.7}, "2:4": {"pattern": "2:4"}}
FORMS = {"frozen": {}, "train_weights": {"train_weights": True}, "blockwise": {"blockwise": True}}
TOKENS = {"distilgpt2": 32_768, "smollm2": 16_384}
DAMPINGS = [0.01, 0.03, 0.1]


def prune_and_measure(folder, name, method, work, tokens, seed, damping, splits):
    corpus, models = Corpus(name, folder), [load(name)]
    batches, options = corpus.batches(tokens, seed), WORK.get(work)

    def prune():
        if method == "Wanda":
            tds.apply_masks(models[0], tds.methods.wanda(models[0], batches, **options))
        elif method == "SparseGPT":
            models[0] = tds.methods.sparsegpt(
                models[0], batches, damping=damping, **options
            ).trained
        elif method != "dense":
            tds.compress(models[0], batches, **options, **FORMS[method])

    seconds, memory = measure(prune)
    return corpus.perplexities(models[0], splits) | {"seconds": seconds, "memory": memory}


def run(**settings):
    return in_new_process(prune_and_measure, ARGS.wikitext, *settings.values())


def result(name, method, work, damping=None, splits=("test", "manual"), tokens=None):
    settings = {"name": name, "method": method, "work": work, "tokens": tokens or TOKENS[name]}
    return RUNS.get(run, **settings, seed=ARGS.seed, damping=damping, splits=splits)


def best_damping():
    """SparseGPT's one setting, chosen where ours were: on distilgpt2's validation text."""
    losses, grid = {}, list(DAMPINGS)
    while True:
        for damping in grid:
            found = result("distilgpt2", "SparseGPT", "2:4", damping, ("validation",))
            losses[damping] = found["validation"]
        if min(grid) < (best := min(losses, key=losses.get)) < max(grid):
            print(f"SparseGPT's validation perplexity by damping: {losses}")
            return best
        grid.append(best * 3 if best == max(grid) else best / 3)


def table(name):
    dense, rows = result(name, "dense", None), []
    for work in ARGS.work:
        for method in ARGS.methods:
            if method != "train_weights" or work == "2:4":
                damping = best_damping() if method == "SparseGPT" else None
                found = result(name, method, work, damping, tokens=ARGS.tokens)
                rises = (f"{found[split] - dense[split]:.1f}" for split in ("test", "manual"))
                rows.append(
                    [
                        work,
                        method,
                        *rises,
                        f"{found['seconds']:.0f} s",
                        f"{found['memory'] / 1e6:.0f} MB",
                    ]
                )
    title = f"{name}: rise in perplexity over {dense['test']:.1f} and {dense['manual']:.1f}"
    show(title, ["work", "method", "WikiText", "manual", "time", "extra memory"], rows)


def memory_at_depth(depth, blockwise):
    sizes = {"n_embd": 512, "n_head": 8, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}

    def peak(layers):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, n_layer=layers))
        batches = [{"input_ids": rows} for rows in torch.randint(256, (4, 2, 128))]
        return measure(
            lambda: tds.compress(model, batches, 0.5, blockwise=blockwise, progress=False)
        )[1]

    # The first call loads every library.
    return list(map(peak, (1, depth)))[1]


def depth(_):
    rows = [
        [
            layers,
            *(
                f"{in_new_process(memory_at_depth, layers, form) / 1e6:.0f} MB"
                for form in (True, False)
            ),
        ]
        for layers in (2, 4, 16)
    ]
    show("Extra memory, for blocks of 12.6 MB", ["blocks", "blockwise", "whole"], rows)


SECTIONS = dict.fromkeys(MODELS, table) | {"depth": depth}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext")
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--work", nargs="+", default=list(WORK), choices=WORK)
    parser.add_argument("--methods", nargs="+", default=["Wanda", "SparseGPT", *FORMS])
    parser.add_argument("--tokens", type=int, help=f"default: {TOKENS}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="results")
    ARGS = parser.parse_args()
    RUNS = Runs(Path(ARGS.out), "compression")
    for section in ARGS.sections:
        SECTIONS[section](section)
