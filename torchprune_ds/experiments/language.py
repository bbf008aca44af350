"""``torchprune-ds compress --text``: from a language model and some text to a pruned folder."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..files import creating_folder
from ..ticket import save_ticket
from ..ticket.file import FILE_NAME
from ..training.evaluation import evaluate
from .jobs import CompressionJob, pruned
from .text import read_documents, token_windows

LEAST_WINDOWS = 32
MOST_HELD_OUT_WINDOWS = 32
BATCH_SIZE = 2


def perplexity(model: nn.Module, windows: Tensor, batch_size: int = BATCH_SIZE) -> float:
    batches = [{"input_ids": rows, "labels": rows} for rows in windows.split(batch_size)]
    return math.exp(evaluate(model, batches).loss)


def compress_language_model(job: CompressionJob) -> dict[str, Any]:
    """Write the pruned model with its tokenizer and its ticket, and return the figures."""
    device, documents = job.check(), read_documents(job.text or "", job.field)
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
    size = job.batch_size or BATCH_SIZE
    before = perplexity(model, held_out, size)
    batches = ([{"input_ids": rows} for rows in part.split(size)] for part in (train, held_out))
    model, figures = pruned(job, model, *batches)
    figures |= {
        "tokens": train.numel(),
        "held_out_tokens": held_out.numel(),
        "batch_size": min(size, len(held_out)),
        "perplexity_before": before,
        "perplexity": perplexity(model, held_out, size),
        # No configuration describes widths that differ from block to block.
        "stock": "widths" not in figures or job.uniform,
    }
    model.to("cpu", stored)
    with creating_folder(job.out) as folder:
        if figures["stock"]:
            model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        save_ticket(model, folder / FILE_NAME, metadata=job.settings())
    return figures


def _split(job: CompressionJob, windows: Tensor) -> tuple[Tensor, Tensor]:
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
