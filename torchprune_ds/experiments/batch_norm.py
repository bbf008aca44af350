"""BatchNorm statistics for a mask that was found without training under it."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..model.parametrized import masking_once
from ..training.batches import Objective
from ..training.evaluation import in_mode

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def recompute_batch_norm(model: nn.Module, batches: Iterable[Any], limit: int = 100) -> None:
    """Set BatchNorm statistics to their averages over `limit` batches, under the current masks."""
    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.track_running_stats]
    if not norms:
        return
    momenta = {norm: norm.momentum for norm in norms}
    objective = Objective(model, None)
    with in_mode(model, training=False), torch.no_grad(), masking_once():
        for norm in norms:
            norm.train().reset_running_stats()
            norm.momentum = None
        for batch in itertools.islice(batches, limit):
            args, kwargs, _ = objective.split(batch)
            model(*args, **kwargs)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
