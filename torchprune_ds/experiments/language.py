"""The job of ``torchprune-ds compress``: from a language model and some text to a pruned folder."""

import itertools
import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..compression.api import Report, compress
from ..files import check_new_folder, creating_folder
from ..model.patterned import PatternName
from ..model.summary import summary
from ..patterns.amounts import check_positive
from ..ticket import save_ticket
from ..ticket.file import FILE_NAME
from ..training.evaluation import evaluate
from .extraction import usable_device
from .text import read_documents, token_windows

LEAST_WINDOWS = 32
MOST_HELD_OUT_WINDOWS = 32


@dataclass(frozen=True)
class LanguageJob:
    model: str
    text: str
    out: str
    amount: float | None = None
    pattern: PatternName = None
    field: str | None = None
    tokens: int = 200_000
    window: int = 256
    batch_size: int = 2
    steps: int | None = None
    train_weights: bool = False
    blockwise: bool = False
    exclude: list[str] | None = None
    seed: int = 0
    device: str = "cpu"


def perplexity(model: nn.Module, windows: Tensor, batch_size: int = 2) -> float:
    batches = [{"input_ids": rows, "labels": rows} for rows in windows.split(batch_size)]
    return math.exp(evaluate(model, batches).loss)


def compress_language_model(job: LanguageJob) -> dict[str, Any]:
    """Write the pruned model with its tokenizer and its ticket, and return the figures."""
    check_positive(tokens=job.tokens, window=job.window, batch_size=job.batch_size)
    if job.amount is None and job.pattern is None:
        raise ValueError("say how much to remove, as with --amount 0.5 or --pattern 2:4")
    check_new_folder(job.out)
    device, documents = usable_device(job.device), read_documents(job.text, job.field)
    # Whatever is wrong with the text shows before a download.
    documents = itertools.chain(list(itertools.islice(documents, 1)), documents)
    import transformers

    safe: dict[str, Any] = {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(job.model, **safe)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, **safe)
    length = min(job.window, getattr(config, "max_position_embeddings", None) or job.window)
    train, held_out = _split(job, token_windows(documents, tokenizer, max(length, 2), job.tokens))
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        job.model, use_safetensors=True, **safe
    )
    # Most CPUs take many times as long in half precision.
    stored = model.dtype
    model.to("cpu" if job.blockwise else device, torch.float32 if device.type == "cpu" else stored)
    before, started = perplexity(model, held_out, job.batch_size), time.perf_counter()
    reports: list[Report] = []
    settings = {
        key: getattr(job, key) for key in ("amount", "pattern", "train_weights", "blockwise")
    }
    compress(
        model,
        [{"input_ids": rows} for rows in train.split(job.batch_size)],
        held_out=[{"input_ids": rows} for rows in held_out.split(job.batch_size)],
        steps=job.steps,
        exclude=job.exclude,
        device=device,
        report=reports.append,
        **settings,
    )
    figures = {
        "seconds": round(time.perf_counter() - started, 2),
        "tokens": train.numel(),
        "held_out_tokens": held_out.numel(),
        "perplexity_before": before,
        "perplexity": perplexity(model, held_out, job.batch_size),
        "divergence": reports[0].divergence,
        "density": summary(model).density,
    }
    model.to("cpu", stored)
    with creating_folder(job.out) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        save_ticket(model, folder / FILE_NAME, metadata=settings)
    return {"model": job.model} | settings | figures


def _split(job: LanguageJob, windows: Tensor) -> tuple[Tensor, Tensor]:
    """The end is held out. The rest is shuffled, so that the first batches speak for all."""
    if len(windows) < LEAST_WINDOWS:
        needed = LEAST_WINDOWS * windows.shape[1]
        source = f"--tokens {job.tokens}" if job.tokens < needed else job.text
        raise ValueError(
            f"too little text: {source} gives {len(windows)} windows of {windows.shape[1]} tokens, "
            f"and at least {LEAST_WINDOWS} are needed, which is {needed:,} tokens"
        )
    count = min(len(windows) // 10, MOST_HELD_OUT_WINDOWS)
    order = torch.randperm(len(windows) - count, generator=torch.Generator().manual_seed(job.seed))
    return windows[order], windows[-count:]
