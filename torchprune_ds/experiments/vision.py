"""``torchprune-ds compress --images``: from an image classifier and a folder to a ticket."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from ..architectures import build_model
from ..files import creating_folder
from ..ticket import save_ticket
from ..ticket.file import FILE_NAME
from .folders import images_in
from .images import read_cropped
from .jobs import CompressionJob, pruned

TORCHVISION = "torchvision:"
BATCH_SIZE = 32
LEAST_IMAGES = 64
MOST_HELD_OUT_IMAGES = 256
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Classifier(NamedTuple):
    model: nn.Module
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # What ``from_ticket`` needs beside the ticket's base.
    metadata: dict[str, Any]


class _Batches(list[Tensor]):
    """Bytes that become the model's inputs only as they are used."""

    def __init__(self, pixels: Tensor, size: int, classifier: Classifier) -> None:
        super().__init__(pixels.split(size))
        self.mean, self.std = (torch.tensor(v).view(-1, 1, 1) for v in classifier[2:4])

    def __iter__(self) -> Any:
        return ((pixels / 255 - self.mean) / self.std for pixels in super().__iter__())


def compress_classifier(job: CompressionJob) -> dict[str, Any]:
    """Write the pruned model's ticket, and return the figures. The images need no labels."""
    device, folder = job.check(), Path(job.images or "")
    files = images_in(folder)
    if min(len(files), job.examples) < LEAST_IMAGES:
        raise ValueError(
            f"too few images: {folder} has {len(files)}, of which {job.examples} may be used, "
            f"and at least {LEAST_IMAGES} are needed"
        )
    classifier = (_from_torchvision if job.model.startswith(TORCHVISION) else _from_timm)(job)
    files = random.Random(job.seed).sample(files, min(len(files), job.examples))
    pixels = read_cropped(files, classifier.size, len(classifier.mean))
    count, size = min(len(pixels) // 10, MOST_HELD_OUT_IMAGES), job.batch_size or BATCH_SIZE
    train = _Batches(pixels[count:], size, classifier)
    held_out = list(iter(_Batches(pixels[:count], size, classifier)))
    model = classifier.model.eval().to("cpu" if job.blockwise else device)

    @torch.no_grad()
    def guesses(model: nn.Module) -> Tensor:
        return torch.cat([model(x.to(next(model.parameters()))).argmax(1) for x in held_out])

    before = guesses(model)
    model, figures = pruned(job, model, train, held_out)
    figures |= {
        "held_out_images": count,
        "agreement": float((guesses(model) == before).double().mean()),
    }
    inputs = {"channels": len(classifier.mean), "size": classifier.size}
    inputs_and_scale = inputs | {"mean": classifier.mean, "std": classifier.std}
    metadata = job.settings() | classifier.metadata | {"preprocessing": inputs_and_scale}
    with creating_folder(job.out) as out:
        save_ticket(model.cpu(), out / FILE_NAME, metadata=metadata)
    return figures | {"batch_size": len(held_out[0])}


def _from_timm(job: CompressionJob) -> Classifier:
    import timm

    if not timm.is_model(job.model) or ":" in job.model:
        raise ValueError(f'timm has no {job.model!r}; for torchvision, write "{TORCHVISION}NAME"')
    config = timm.models.get_pretrained_cfg(job.model) or timm.models.PretrainedCfg()
    options: Any = (
        {"img_size": job.image_size} if job.image_size and config.fixed_input_size else {}
    )
    model = _with_weights(
        job, lambda classes: timm.create_model(job.model, num_classes=classes, **options)
    ) or timm.create_model(job.model, pretrained=True, **options)
    return Classifier(model, job.image_size or config.input_size[-1], config.mean, config.std, {})


def _from_torchvision(job: CompressionJob) -> Classifier:
    from torchvision import models

    name = job.model.removeprefix(TORCHVISION)
    if name not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {name!r}")
    published = models.get_model_weights(name)["DEFAULT"]
    size = job.image_size or published.transforms().crop_size[0]
    model = _with_weights(job, lambda classes: build_model(name, 3, size, classes))
    if model is None:
        model = build_model(name, 3, size, 1000)
        # The published weights may have an auxiliary head besides.
        state = published.get_state_dict(progress=True, check_hash=True)
        model.load_state_dict({key: state[key] for key in model.state_dict()})
    # These two were published with inputs between -1 and 1.
    mean, std = ((0.5,) * 3,) * 2 if name in ("googlenet", "inception_v3") else IMAGENET
    classes = len(list(model.parameters())[-1])
    return Classifier(model, size, mean, std, {"model": name, "classes": list(range(classes))})


def _with_weights(job: CompressionJob, build: Any) -> nn.Module | None:
    """The model with the user's own weights, if there are any, and as many classes as they have."""
    if job.weights is None:
        return None
    try:
        state = safetensors.torch.load_file(job.weights)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{job.weights} is not a safetensors file: {error}") from error
    model = build(1000)
    last = list(dict(model.named_parameters()))[-1]
    if last in state and len(state[last]) != 1000:
        model = build(len(state[last]))
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{job.weights} is not for {job.model}: {error!s:.300}") from error
    return model
