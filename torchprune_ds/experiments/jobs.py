"""What ``torchprune-ds compress`` does alike for language and vision models."""

import dataclasses
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..channels.gating import PATTERN as CHANNELS
from ..compression.api import Report, compress
from ..deploy.shrinking import shrink
from ..files import check_new_folder
from ..model.patterned import PatternName
from ..model.replicas import Replica
from ..model.summary import summary
from ..patterns.amounts import check_positive
from ..patterns.channels import CostName
from ..sharding import Ranks
from ..training.calls import call_for
from .extraction import usable_device

# Widths that vector instructions and tensor cores fill.
USUAL_MULTIPLE = 8
LATENCY_ROUNDS = 7


@dataclass(frozen=True)
class CompressionJob:
    model: str
    out: str
    text: str | None = None
    images: str | None = None
    amount: float | None = None
    pattern: PatternName = None
    train_weights: bool = False
    blockwise: bool = False
    cost: CostName = "parameters"
    multiple: int | None = None
    uniform: bool = False
    exclude: list[str] | None = None
    steps: int | None = None
    batch_size: int | None = None
    seed: int = 0
    device: str = "cpu"
    field: str | None = None
    tokens: int = 200_000
    window: int = 256
    weights: str | None = None
    image_size: int | None = None
    examples: int = 8192

    def check(self) -> torch.device:
        """Refuse now what would otherwise fail after a download or the training."""
        counts = "batch_size", "tokens", "window", "image_size", "examples"
        check_positive(**{name: getattr(self, name) for name in counts})
        if self.amount is None and not (isinstance(self.pattern, str) and ":" in self.pattern):
            raise ValueError("say how much to remove, as with --amount 0.5 or --pattern 2:4")
        check_new_folder(self.out)
        return usable_device(self.device)

    def settings(self) -> dict[str, Any]:
        """As ``compress`` takes them."""
        names = "amount", "pattern", "train_weights", "blockwise", "cost", "uniform", "exclude"
        usual = USUAL_MULTIPLE if self.pattern == CHANNELS else 1
        multiple = usual if self.multiple is None else self.multiple
        return {name: getattr(self, name) for name in names} | {"multiple": multiple}


def pruned(
    job: CompressionJob, model: nn.Module, train: list[Any], held_out: list[Any]
) -> tuple[nn.Module, dict[str, Any]]:
    """The model under masks, or for channels a smaller one; and the figures."""
    reports: list[Report] = []
    dense, started = Replica(model).module, time.perf_counter()
    options: dict[str, Any] = {"steps": job.steps, "device": job.device, "report": reports.append}
    compress(model, train, held_out=held_out, **job.settings(), **options)
    figures = {"model": job.model, **job.settings(), "divergence": reports[0].divergence}
    figures["seconds"] = round(time.perf_counter() - started, 2)
    if job.pattern != CHANNELS:
        return model, figures | {"density": summary(model).density}
    small = shrink(model)
    figures |= {"widths": dataclasses.asdict(summary(small).widths)}  # type: ignore[arg-type]
    return small, figures | {"latency": latencies([dense, small], held_out[0])}


@torch.no_grad()
def latencies(models: list[nn.Module], batch: Any) -> list[float]:
    """The median seconds that each takes for `batch`. They take turns, as a machine drifts."""
    device, call = Ranks(models[0]).device, call_for(models[0], batch)
    times: list[list[float]] = [[] for _ in models]
    for _ in range(1 + LATENCY_ROUNDS):
        for model, own in zip(models, times, strict=True):
            started = time.perf_counter()
            call.run(model, device)
            torch.get_device_module(device).synchronize()
            own.append(time.perf_counter() - started)
    return [statistics.median(own[1:]) for own in times]
