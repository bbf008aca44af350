"""Half of the heads and neurons: python tests/benchmarks/heads.py WIKITEXT SECTION ...

WIKITEXT is as for compression.py. The rival's settings are chosen on distilgpt2's validation text.
"""

import argparse
import functools
import itertools
from pathlib import Path

import torch
from corpora import MODELS, Corpus, load
from timing import duration, interleave, ratio, show
from torch.nn import functional

import torchprune_ds as tds
from torchprune_ds.experiments.runs import Runs

# As many as compress measures its own importance on.
TAYLOR_BATCHES = 16


@functools.cache
def data(name, tokens):
    corpus = Corpus(name, ARGS.wikitext)
    return corpus, corpus.batches(tokens, seed=0)


def readers(model):
    """The layers that read heads, and those that read neurons, each with the inputs in a unit."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    named = list(model.named_modules())
    attention = [m for name, m in named if name.endswith(("attn.c_proj", "o_proj"))]
    neurons = [m for name, m in named if name.endswith(("mlp.c_proj", "down_proj"))]
    return [(attention, config.hidden_size // heads), (neurons, 1)]


def by_input(layer, tensor):
    return tensor.T if isinstance(layer, torch.nn.Linear) else tensor


@functools.cache
def taylor_scores(name, tokens):
    """Molchanov et al.'s: the square of each unit's first-order effect, summed over batches."""
    model, scores = load(name).requires_grad_(False), [0, 0]
    for layers, _ in readers(model):
        for layer in layers:
            layer.weight.requires_grad_()
    for batch in data(name, tokens)[1][:TAYLOR_BATCHES]:
        model.zero_grad()
        model(**batch, labels=batch["input_ids"]).loss.backward()
        for kind, (layers, size) in enumerate(readers(model)):
            effects = [by_input(m, m.weight.data * m.weight.grad).sum(1) for m in layers]
            scores[kind] += torch.stack(effects).unflatten(1, (-1, size)).sum(2).square()
    return scores


def taylor(name, tokens, is_global, rate, steps):
    (corpus, batches), dense, model = data(name, tokens), load(name), load(name)
    for (layers, size), scores in zip(readers(model), taylor_scores(name, tokens), strict=True):
        # Each layer keeps its best unit. Without a global ranking, all keep as many as can be.
        ranks = scores.argsort(1).argsort(1).float()
        values = scores.masked_fill(ranks == ranks.max(), torch.inf) if is_global else ranks
        kept = torch.zeros(scores.numel(), dtype=torch.bool)
        kept[values.flatten().topk(scores.numel() // 2).indices] = True
        for layer, flags in zip(layers, kept.view_as(scores), strict=True):
            by_input(layer, layer.weight.data)[~flags.repeat_interleave(size)] = 0
    model = tds.shrink(model, batches[0])
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], rate, fused=True
    )
    for step, batch in zip(range(steps), itertools.cycle(batches), strict=False):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 5, 1) * (1 - step / steps)
        with torch.no_grad():
            target = dense(**batch).logits.flatten(0, 1).softmax(1)
        optimizer.zero_grad()
        functional.cross_entropy(model(**batch).logits.flatten(0, 1), target).backward()
        optimizer.step()
    return figures(corpus, model, ARGS.splits if steps else ["validation"])


def ours(name, tokens):
    corpus, batches = data(name, tokens)
    options = {"pattern": "channels", "train_weights": True, "multiple": 8, "steps": len(batches)}
    small = tds.shrink(tds.compress(load(name), batches, 0.5, **options))
    tds.save_ticket(small, RUNS.path({"ours": name}, ".safetensors"))
    return figures(corpus, small, ARGS.splits) | {"table": str(tds.summary(small))}


def whole(name):
    return figures(data(name, ARGS.tokens)[0], load(name), ARGS.splits)


def figures(corpus, model, splits):
    return corpus.perplexities(model, splits) | {"size": model.num_parameters()}


def rival(name, **settings):
    settings = {
        "name": name,
        "tokens": ARGS.tokens,
        "steps": len(data(name, ARGS.tokens)[1]),
    } | settings
    return RUNS.get(taylor, **settings)


def table(name):
    def loss(**settings):
        return rival("distilgpt2", **settings)["validation"]

    is_global = min((False, True), key=lambda flag: loss(is_global=flag, rate=0, steps=0))
    rate = 1e-3
    while True:
        near = [float(f"{rate * factor:.1g}") for factor in (1, 0.32, 3.2)]
        if (better := min(near, key=lambda r: loss(is_global=is_global, rate=r))) == rate:
            break
        rate = better
    runs = {
        "dense": RUNS.get(whole, name=name),
        f"Taylor, global {is_global}, rate {rate}": rival(name, is_global=is_global, rate=rate),
        "compress": RUNS.get(ours, name=name, tokens=ARGS.tokens),
    }
    rows = [
        [k, f"{v['test']:.1f}", f"{v['manual']:.1f}", f"{v['size']:,}"] for k, v in runs.items()
    ]
    show(f"{name}: perplexity", ["method", "WikiText", "manual", "parameters"], rows)


@torch.no_grad()
def latency(_):
    RUNS.get(ours, name="distilgpt2", tokens=ARGS.tokens)
    small = tds.from_ticket(RUNS.path({"ours": "distilgpt2"}, ".safetensors"))
    models, x = {"dense": load("distilgpt2"), "shrunk": small}, torch.randint(50_000, (1, 256))
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    works = {
        "reading 256 tokens": lambda model: model(x, logits_to_keep=1),
        "generating 16": lambda model: model.generate(x[:, :16], **options),
    }
    rows = []
    for label, work in works.items():
        times = interleave({k: functools.partial(work, m) for k, m in models.items()}, rounds=7)
        rows.append([label, *map(duration, times.values()), ratio(times, "dense", "shrunk")])
    show("distilgpt2", ["work", "dense", "shrunk", "times as fast"], rows)


SECTIONS = dict.fromkeys(MODELS, table) | {"latency": latency}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext")
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--out", default="results")
    parser.set_defaults(splits=["validation", "test", "manual"])
    ARGS = parser.parse_args()
    RUNS = Runs(Path(ARGS.out), "heads")
    for section in ARGS.sections:
        SECTIONS[section](section)
