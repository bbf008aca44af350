"""The main job: from data and a model's name to a ticket, and back to its accuracy."""

import dataclasses
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..architectures import DEFAULT_MODEL, build_model, needs_colour
from ..files import PathLike
from ..model.summary import Row, Summary, summary
from ..model.weights import init_weights
from ..patterns.amounts import check_positive
from ..ticket import TicketError, from_ticket, read_ticket, save_ticket
from ..ticket.file import file_of
from ..training.evaluation import evaluate
from .data import DEFAULT_DIR, SAMPLE, Preprocessing, TensorBatches, load_images
from .registry import find_masks, strong_ticket


@dataclass(frozen=True)
class Job:
    data: str = SAMPLE
    data_dir: str = DEFAULT_DIR
    model: str = DEFAULT_MODEL
    method: str = "double_score"
    amount: float | None = None
    epochs: int = 20
    batch_size: int = 128
    lr: float | None = None
    image_size: int | None = None
    seed: int = 0
    device: str = "cpu"
    out: str | None = None


def extract(job: Job) -> tuple[dict[str, Any], Summary]:
    """Find a strong ticket in a seeded random network. Return the figures and the densities."""
    _check(job)
    device = usable_device(job.device)
    channels = 3 if needs_colour(job.model) else None
    images = load_images(job.data, job.data_dir, size=job.image_size, channels=channels)
    prepare = Preprocessing.fitted_to(images.train.pixels)
    train = TensorBatches(
        prepare(images.train.pixels), images.train.labels, job.batch_size, job.seed
    )
    test = TensorBatches(prepare(images.test.pixels), images.test.labels, job.batch_size)

    torch.manual_seed(job.seed)
    model = build_model(job.model, prepare.channels, prepare.size, len(images.classes))
    scale: Any = {"density": 1 - job.amount} if job.amount else {}
    init_weights(model, job.seed, **scale).to(device)
    try:
        before, started = evaluate(model, test), time.perf_counter()
    except RuntimeError as error:
        raise ValueError(
            f"{job.model} cannot run on images of {prepare.size} px; "
            f"try another --image-size ({error})"
        ) from error
    options = {"epochs": job.epochs, "lr": job.lr}
    masks = find_masks(job.method, model, train, None, job.amount, job.seed, **options)
    ticket = strong_ticket(model, masks, train)
    seconds = time.perf_counter() - started

    table = summary(ticket)
    settings = {
        key: getattr(job, key) for key in ("data", "model", "method", "amount", "epochs", "seed")
    }
    if job.out is not None:
        inputs = {"preprocessing": dataclasses.asdict(prepare), "classes": images.classes}
        save_ticket(ticket, job.out, metadata=settings | inputs)
    figures = {
        "accuracy_before": before.accuracy,
        "accuracy": evaluate(ticket, test).accuracy,
        "density": table.density,
        "densities": table.densities,
        "seconds": round(seconds, 2),
    }
    return settings | figures, table


def rebuild(path: PathLike, metadata: dict[str, Any]) -> tuple[nn.Module, Preprocessing, list[str]]:
    """The model, preprocessing and class names of a ticket that the command line wrote."""
    try:
        prepare, classes = Preprocessing(**metadata["preprocessing"]), list(metadata["classes"])
    except (KeyError, TypeError) as error:
        raise TicketError(
            f"{path} was not written by the command line, so it does not name its model; "
            "open it with torchprune_ds.load_ticket"
        ) from error
    return from_ticket(path), prepare, classes


def evaluate_ticket(path: str, data: str | None, data_dir: str, device: str) -> dict[str, Any]:
    """The ticket's accuracy on the test split of `data`, by default the data that it came from."""
    metadata = read_ticket(path).metadata
    model, prepare, classes = rebuild(path, metadata)
    data = data or str(metadata.get("data", SAMPLE))
    images = load_images(data, data_dir, size=prepare.size, channels=prepare.channels)
    if unknown := [name for name in images.classes if name not in classes]:
        raise ValueError(f"{data} has the class {unknown[0]!r}, which the ticket does not know")
    labels = images.test.labels
    if images.classes != classes:
        labels = labels.new_tensor([classes.index(name) for name in images.classes])[labels]
    metrics = evaluate(
        model.to(usable_device(device)), TensorBatches(prepare(images.test.pixels), labels)
    )
    return {"data": data, "examples": len(labels), **metrics._asdict()}


def inspect_ticket(path: str) -> tuple[dict[str, Any], Summary]:
    ticket = read_ticket(path)
    table = Summary(
        tuple(Row(m.name, tuple(m.shape), m.kept, m.shape.numel()) for m in ticket.masks)
    )
    size = file_of(path).stat().st_size
    facts = {
        "bytes": size,
        "bits_per_entry": round(8 * size / max(table.total.entries, 1), 3),
        "seeds": sorted({t.recipe["seed"] for t in ticket.tensors if t.recipe}),
        "needs_base_model": ticket.needs_base,
        "base": ticket.base and str(ticket.base),
        "stored_tensors": sum(t.data is not None for t in ticket.tensors),
        "metadata": ticket.metadata,
        "density": table.density,
        "densities": table.densities,
    }
    return facts, table


def _check(job: Job) -> None:
    """Refuse now what would otherwise fail after the training."""
    check_positive(epochs=job.epochs, batch_size=job.batch_size, image_size=job.image_size)
    if job.amount is not None and not 0 <= job.amount < 1:
        raise ValueError(f"amount is the fraction removed and must lie in [0, 1), got {job.amount}")
    if job.out is not None and (Path(job.out).is_dir() or not Path(job.out).parent.is_dir()):
        raise ValueError(f"cannot write {job.out}: give a file name in a folder that exists")


def usable_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name!r}: {error}") from error
    return torch.device(name)
