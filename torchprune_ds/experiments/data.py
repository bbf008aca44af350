"""Image classification data, held in memory."""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .images import Labelled, as_pixels, read_folder, stack_images

SAMPLE = "sample"
DEFAULT_DIR = "data"


class TensorBatches:
    """Batches of two tensors, many times quicker than a ``DataLoader``. With a seed, shuffled."""

    def __init__(
        self, inputs: Tensor, targets: Tensor, batch_size: int = 128, seed: int | None = None
    ) -> None:
        self.inputs, self.targets, self.batch_size = inputs, targets, batch_size
        self.generator = None if seed is None else torch.Generator().manual_seed(seed)

    def __len__(self) -> int:
        # BatchNorm cannot train on a last batch of one.
        stray = self.generator is not None and len(self.targets) > 1
        return -(-(len(self.targets) - (stray and self.batch_size > 1)) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        size = len(self.targets)
        if self.generator is None:
            order = torch.arange(size, device="cpu")
        else:
            order = torch.randperm(size, generator=self.generator, device="cpu")
        for indices in order.split(self.batch_size)[: len(self)]:
            yield self.inputs.index_select(0, indices.to(self.inputs.device)), self.targets[indices]


class Splits(NamedTuple):
    train: Iterable[Any]
    validation: Iterable[Any]
    test: Iterable[Any]


@dataclass(frozen=True)
class Preprocessing:
    """What turns an image into the model's input. A ticket stores it."""

    channels: int
    size: int
    mean: float
    std: float

    def __call__(self, pixels: Tensor) -> Tensor:
        return pixels.float().div_(255).sub_(self.mean).div_(self.std)

    @classmethod
    def fitted_to(cls, pixels: Tensor) -> "Preprocessing":
        # From whole counts, so that the result does not depend on the order of a sum.
        counts = torch.bincount(pixels.reshape(-1), minlength=256).double()
        levels = torch.arange(256, dtype=torch.float64, device=counts.device) / 255
        shares = counts / counts.sum()
        mean = float(levels @ shares)
        std = float((levels - mean).square() @ shares) ** 0.5
        return cls(pixels.shape[1], pixels.shape[2], round(mean, 4), round(std, 4) or 1.0)


@dataclass(frozen=True)
class Images:
    train: Labelled
    test: Labelled
    classes: list[str]


def load_images(
    source: str = SAMPLE,
    directory: str | Path = DEFAULT_DIR,
    *,
    size: int | None = None,
    channels: int | None = None,
) -> Images:
    """Read the bundled sample, a torchvision dataset by its name, or an image folder.

    Args:
        source: ``"sample"``, a name such as ``"FashionMNIST"``, or a path.
        directory: where torchvision keeps its downloads.
        size: the side to which images are scaled. By default a dataset's own, or 32 if it has none.
        channels: 1 or 3. By default a dataset's own, and 3 for a folder.
    """
    if source == SAMPLE:
        with resources.files(__package__).joinpath("fashion_sample.npz").open("rb") as file:
            arrays = dict(np.load(file))
        train, test = (
            Labelled(
                as_pixels(arrays[f"{split}_images"], size, channels),
                torch.from_numpy(arrays[f"{split}_labels"]).long(),
            )
            for split in ("train", "test")
        )
        return Images(train, test, arrays["classes"].tolist())
    from torchvision import datasets

    known = {
        name.lower(): getattr(datasets, name) for name in datasets.__all__ if name[0].isupper()
    }
    if source.lower() in known:
        return _from_torchvision(known[source.lower()], Path(directory), size, channels)
    if not Path(source).is_dir():
        raise ValueError(f'{source!r} is neither "sample", a torchvision dataset nor a folder')
    return Images(*read_folder(Path(source), size or 32, channels or 3))


def _from_torchvision(kind: Any, directory: Path, size: int | None, channels: int | None) -> Images:
    splits = []
    for train in (True, False):
        dataset = _open_dataset(kind, directory, train)
        raw = getattr(dataset, "data", None)
        if isinstance(raw, Tensor | np.ndarray) and hasattr(dataset, "targets"):
            labels = torch.as_tensor(dataset.targets).long()
            pixels = as_pixels(np.asarray(raw), size, channels)
            splits.append(Labelled(pixels, labels[:, 0] if labels.dim() > 1 else labels))
        else:
            splits.append(stack_images(dataset, len(dataset), size or 32, channels or 3))
    classes = getattr(dataset, "classes", None) or range(int(splits[0].labels.max()) + 1)
    return Images(splits[0], splits[1], [str(name) for name in classes])


def _open_dataset(kind: Any, directory: Path, train: bool) -> Any:
    arguments = inspect.signature(kind).parameters
    split: Any = (
        {"train": train} if "train" in arguments else {"split": "train" if train else "test"}
    )
    try:
        # Torchvision reports on downloads to standard output, which --json needs for itself.
        with contextlib.redirect_stdout(sys.stderr):
            return kind(str(directory), download=True, **split)
    except TypeError as error:
        raise ValueError(
            f"{kind.__name__} is not a plain classification dataset: {error}"
        ) from error
    except (OSError, RuntimeError) as error:
        files = [Path(name).stem for name, *_ in getattr(kind, "resources", ())]
        what = (
            f"{', '.join(files)} (unpacked)" if files else getattr(kind, "filename", "its archive")
        )
        where = directory / kind.__name__ / "raw" if files else directory
        raise OSError(
            f"could not download {kind.__name__}; put {what} in {where}, or pass another --data-dir"
        ) from error


def tuning_splits(images: Images, seed: int, batch_size: int = 128) -> Splits:
    """Standardised batches. The last twelfth of the training images is for validation."""
    prepare = Preprocessing.fitted_to(images.train.pixels)
    inputs, labels = prepare(images.train.pixels), images.train.labels
    cut = len(labels) - len(labels) // 12
    return Splits(
        TensorBatches(inputs[:cut], labels[:cut], batch_size, seed),
        TensorBatches(inputs[cut:], labels[cut:], 500),
        TensorBatches(prepare(images.test.pixels), images.test.labels, 500),
    )
