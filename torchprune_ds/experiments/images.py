"""Image files and arrays, brought to one size and one number of channels."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .folders import FilesByClass, split_files

# Values in one split, each of which takes five bytes while it is in use.
MAX_VALUES = 2_000_000_000
# The bits that cameras and scanners fill in a file of 16.
DEPTHS = (8, 10, 12, 14, 16)
# For each of Pillow's layouts of a deep PNG, one that shows the low bytes.
LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "RGBA"}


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


def _check_size(count: int, size: int, channels: int) -> None:
    if count * channels * size**2 > MAX_VALUES:
        raise ValueError(
            f"{count} images of {size} px exceed the limit of {MAX_VALUES:,} values in memory; "
            "lower --image-size, or call fit with a DataLoader"
        )


def stack_images(
    examples: Iterable[tuple[Image.Image, int]], count: int, size: int, channels: int
) -> Labelled:
    _check_size(count, size, channels)
    pixels, labels = np.empty((count, channels, size, size), np.uint8), []
    for index, (image, label) in enumerate(examples):
        square = _flatten(image).convert("L" if channels == 1 else "RGB").resize((size, size))
        pixels[index] = np.asarray(square).reshape(size, size, channels).transpose(2, 0, 1)
        labels.append(int(label))
    return Labelled(torch.from_numpy(pixels), torch.tensor(labels, device="cpu"))


def _flatten(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it, with transparency over white."""
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def read_folder(root: Path, size: int, channels: int) -> tuple[Labelled, Labelled, list[str]]:
    """Training and test images, and the names of their classes."""
    train, test = split_files(root)
    if len(train) < 2 or not any(test.values()):
        raise ValueError(f"{root} needs a folder of at least two images for each of two classes")
    classes = sorted(train)
    _check_size(sum(map(len, train.values())), size, channels)
    depth = _depth(path for split in (train, test) for files in split.values() for path in files)

    def load(files: FilesByClass) -> Labelled:
        listed = [(path, i) for i, name in enumerate(classes) for path in files.get(name, ())]
        return stack_images(((_read(p, depth), i) for p, i in listed), len(listed), size, channels)

    return load(train), load(test), classes


def read_cropped(files: list[Path], size: int, channels: int) -> Tensor:
    """The central square of each image, which is what a pretrained classifier expects."""
    _check_size(len(files), size, channels)
    depth = _depth(files)
    squares = (
        (ImageOps.fit(_flatten(_read(path, depth)).convert("RGB"), (size, size)), 0)
        for path in files
    )
    return stack_images(squares, len(files), size, channels).pixels


def _depth(files: Iterable[Path]) -> int:
    """One scale for all, or a dark image would be brightened."""
    peak = max(map(_peak, files))
    return next((depth for depth in DEPTHS if peak < 1 << depth), 16)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def _deep_values(path: Path, image: Image.Image) -> Any:
    """The colour or grey values of an image with more than eight bits. Any other is not decoded."""
    if image.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(image))
    layout = image.tile[0].args if image.format == "PNG" else None  # type: ignore[attr-defined]
    if layout not in LOW_BYTES:
        return None
    # Pillow keeps only the high bytes of these, so read the file again for the low ones.
    with _opened(path) as again:
        again.tile = [again.tile[0]._replace(args=LOW_BYTES[layout])]  # type: ignore[attr-defined]
        high, low = (np.asarray(ImageOps.exif_transpose(each)) for each in (image, again))
    low = low[..., 1:2] if layout == "LA;16B" else low[..., :3]
    return high[..., :3].astype(np.uint16) << 8 | low


def _peak(path: Path) -> int:
    with _opened(path) as image:
        values = _deep_values(path, image)
        return 0 if values is None else int(values.max())


def _read(path: Path, depth: int) -> Image.Image:
    """The image at eight bits, where a deep one has `depth`."""
    with _opened(path) as image:
        values, upright = _deep_values(path, image), ImageOps.exif_transpose(image)
    if values is None:
        return upright
    scaled = Image.fromarray((values >> depth - 8).clip(0, 255).astype(np.uint8))
    if upright.mode == "RGBA":
        scaled.putalpha(upright.getchannel("A"))
    return scaled
