"""Image files and arrays, brought to one size and one number of channels."""

import math
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

# Values in one split, each of which takes five bytes while it is in use.
MAX_VALUES = 2_000_000_000
HELD_OUT_EVERY = 5
TEST_FOLDERS = ("test", "val", "valid", "validation")
SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}
SUFFIXES |= {".avif", ".heic"}


class Labelled(NamedTuple):
    # Bytes of shape (count, channels, size, size).
    pixels: Tensor
    labels: Tensor


def as_pixels(array: Any, size: int | None, channels: int | None) -> Tensor:
    """From bytes of shape (count, height, width) or (count, height, width, 3)."""
    own = torch.from_numpy(array[..., None] if array.ndim == 3 else array).permute(0, 3, 1, 2)
    size, channels = size or own.shape[2], channels or own.shape[1]
    if own.shape[1:] == (channels, size, size):
        return own.contiguous()
    images = ((Image.fromarray(image), 0) for image in array)
    return stack_images(images, len(array), size, channels).pixels


def stack_images(examples: Iterable[Any], count: int, size: int, channels: int) -> Labelled:
    shape = count, channels, size, size
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"{count} images of {size} px exceed the limit of {MAX_VALUES:,} values in memory; "
            "lower --image-size, or call fit with a DataLoader"
        )
    pixels, labels = np.empty(shape, np.uint8), []
    for index, (image, label) in enumerate(examples):
        square = _flatten(image).convert("L" if channels == 1 else "RGB").resize((size, size))
        pixels[index] = np.asarray(square).reshape(size, size, channels).transpose(2, 0, 1)
        labels.append(int(label))
    return Labelled(torch.from_numpy(pixels), torch.tensor(labels, device="cpu"))


def _flatten(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: eight bits deep, with transparency over white."""
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def read_folder(root: Path, size: int, channels: int) -> tuple[Labelled, Labelled, list[str]]:
    """Training and test images from one folder for each class.

    These may lie under ``train`` and ``test`` (or ``val``). If not, every fifth image is for test.
    """
    folders = {path.name.lower(): path for path in _visible(root.iterdir(), root) if path.is_dir()}
    train = _files_by_class(folders.get("train", root))
    test_name = next((name for name in TEST_FOLDERS if name in folders), None)
    if "train" in folders and test_name is not None:
        test = _files_by_class(folders[test_name])
    else:
        test = {name: files[1::HELD_OUT_EVERY] for name, files in train.items()}
        train = {name: sorted(set(files) - set(test[name])) for name, files in train.items()}
    if len(train) < 2 or not any(test.values()):
        raise ValueError(f"{root} needs a folder of at least two images for each of two classes")
    if unknown := sorted(test.keys() - train.keys()):
        raise ValueError(f"class {unknown[0]!r} has test images but no training images in {root}")
    classes = sorted(train)

    def load(files: dict[str, list[Path]]) -> Labelled:
        listed = [(path, i) for i, name in enumerate(classes) for path in files.get(name, ())]
        return stack_images(((_open(p), i) for p, i in listed), len(listed), size, channels)

    return load(train), load(test), classes


def _visible(paths: Iterable[Path], root: Path) -> list[Path]:
    """Without what macOS, Jupyter and the like leave behind."""
    return sorted(
        path
        for path in paths
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    )


def _files_by_class(root: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for folder in filter(Path.is_dir, _visible(root.iterdir(), root)):
        files = [p for p in _visible(folder.rglob("*"), root) if p.suffix.lower() in SUFFIXES]
        if files:
            # macOS spells accents with two code points where other systems use one.
            classes.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(files)
    return classes


def _open(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
