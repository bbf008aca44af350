"""Image folders as people keep them, and torchvision's datasets."""

import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_equal

from torchprune_ds.experiments import TensorBatches, load_images


def save(root, name, image, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(root / name, **options)


def grey(level, size=(8, 8)):
    return Image.new("RGB", size, (level,) * 3)


def test_an_untidy_folder_equals_a_clean_one(tmp_path):
    clean, untidy = tmp_path / "clean", tmp_path / "untidy"
    decomposed = unicodedata.normalize("NFD", "café")
    forms = {
        "0.PNG": grey(90, (30, 11)),
        "1.JPG": grey(90).convert("L"),
        "2.png": grey(90).convert("RGBA"),
        "3.gif": grey(90).quantize(),
        "4.png": Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)),
        "more/5.Tiff": grey(90).convert("CMYK"),
    }
    for index, (name, image) in enumerate(forms.items()):
        save(untidy, f"{decomposed}/{name}", image)
        save(untidy, f"tea/{index}.png", Image.new("RGBA", (5, 5), (0, 0, 0, 0)))
        save(clean, f"café/{index}.png", grey(90))
        save(clean, f"tea/{index}.png", grey(255))
    for stray in (".DS_Store", "tea/.DS_Store", "tea/._0.png", "tea/Thumbs.db", "notes.txt"):
        (untidy / stray).write_bytes(b"\0")
    for hidden in ("tea/.ipynb_checkpoints/0.png", "__MACOSX/tea/0.png"):
        save(untidy, hidden, grey(0))
    (untidy / "empty").mkdir()
    expected, actual = (load_images(str(root), size=8) for root in (clean, untidy))
    assert actual.classes == expected.classes == ["café", "tea"]
    assert_equal((actual.train, actual.test), (expected.train, expected.test))
    assert (len(actual.train.labels), len(actual.test.labels)) == (10, 2)


def test_split_folders_and_camera_rotation(tmp_path):
    upright = Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8))
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("Train/a/0.png", "Train/b/0.png"):
        save(tmp_path, name, upright)
    save(tmp_path, "val/b/0.png", upright.rotate(90), exif=exif)
    data = load_images(str(tmp_path), size=8)
    assert data.test.labels.tolist() == [1]
    assert_equal(data.test.pixels[0], data.train.pixels[0])
    save(tmp_path, "val/c/0.png", upright)
    with pytest.raises(ValueError, match="class 'c'"):
        load_images(str(tmp_path))


def fill(root, folders):
    """Five images in each folder, whose grey level is ten times its place in the list."""
    for level, folder in enumerate(folders.split(), 1):
        for index in range(5):
            save(root, f"{folder}/{index}.png", grey(10 * level))


def levels(split):
    return sorted(set(zip(split.labels.tolist(), split.pixels[:, 0, 0, 0].tolist(), strict=True)))


@pytest.mark.parametrize(
    ("folders", "classes", "test"),
    [
        ("Training/a Training/b Testing/a Testing/b", "a b", [(0, 30), (1, 40)]),
        ("seg_train/a seg_train/b seg_test/b seg_pred", "a b", [(1, 30)]),
        ("train/a train/b val/a test", "a b", [(0, 30)]),
        ("train/a train/b val/a test/images", "a b", [(0, 30)]),
        ("train/a train/b test/a val/b", "a b", [(0, 30)]),
        ("train/a train/b test", "a b", [(0, 10), (1, 20)]),
        ("bus car train", "bus car train", [(0, 10), (1, 20), (2, 30)]),
    ],
)
def test_splits_are_told_from_classes(tmp_path, folders, classes, test):
    fill(tmp_path, folders)
    data = load_images(str(tmp_path), size=8)
    assert data.classes == classes.split() and levels(data.test) == test
    assert levels(data.train) == [(label, 10 * label + 10) for label in range(len(data.classes))]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("Training Testing", "named as splits"),
        ("bus train/steam train/diesel", "or a class beside bus"),
        ("train/a train/b train_2/a train_2/b test/a", "beside train_2"),
        ("train/a train/b test/c test/d", "class 'c'"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, folders, message):
    fill(tmp_path, folders)
    with pytest.raises(ValueError, match=message):
        load_images(str(tmp_path))


def test_linked_folders_are_read_once(tmp_path):
    fill(tmp_path, "images/a images/b elsewhere")
    for name, target in {"more": "elsewhere", "again": "elsewhere", "up": "images"}.items():
        (tmp_path / "images/b" / name).symlink_to(tmp_path / target)
    data = load_images(str(tmp_path / "images"), size=8)
    assert torch.cat([data.train.labels, data.test.labels]).bincount().tolist() == [5, 10]


def deep_png(pixel):
    """Eight by eight of one 16-bit pixel, by the PNG specification. Pillow writes only grey."""
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[len(pixel)]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + np.array(pixel, ">u2").tobytes() * 8) * 8),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("depth", [8, 12, 16])
@pytest.mark.parametrize("colours", [1, 3])
@pytest.mark.parametrize("alpha", [[], [65535]])
def test_fewer_bits_in_a_deep_file_stay_visible_and_in_proportion(tmp_path, depth, colours, alpha):
    for name, level in {"bright": 200, "dark": 7}.items():
        (tmp_path / name).mkdir()
        for index in range(2):
            pixel = [level << depth - 8] * colours + alpha
            (tmp_path / name / f"{index}.png").write_bytes(deep_png(pixel))
    assert levels(load_images(str(tmp_path), size=8).train) == [(0, 200), (1, 7)]


def test_bad_folders(tmp_path):
    with pytest.raises(ValueError, match="two classes"):
        load_images(str(tmp_path))
    for name in ("a/0.png", "a/1.png", "b/0.png"):
        save(tmp_path, name, grey(0))
    with pytest.raises(ValueError, match="exceed the limit"):
        load_images(str(tmp_path), size=100_000)
    (tmp_path / "b/broken.jpg").write_bytes(b"not a picture")
    with pytest.raises(ValueError, match="broken.jpg"):
        load_images(str(tmp_path))


def test_torchvisions_layout_and_a_failed_download(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise RuntimeError("no network")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", offline)
    with pytest.raises(OSError, match="train-images-idx3-ubyte.*FashionMNIST.raw"):
        load_images("FashionMNIST", tmp_path)
    pixels = np.arange(3 * 784).astype(np.uint8)
    for split in ("train", "t10k"):
        raw = tmp_path / "FashionMNIST/raw"
        header = np.array([0x803, 3, 28, 28], ">u4").tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(
            np.array([0x801, 3], ">u4").tobytes() + b"\4\0\7"
        )
    data = load_images("fashionmnist", tmp_path)
    assert data.train.pixels.flatten().tolist() == pixels.tolist()
    assert data.test.labels.tolist() == [4, 0, 7] and data.classes[1] == "Trouser"


def test_the_bundled_sample():
    data = load_images()
    assert data.train.labels.bincount().tolist() == [440] * 10
    assert data.test.pixels.shape == (1000, 1, 28, 28)


@pytest.mark.parametrize(
    ("count", "seed", "sizes"), [(10, 0, [4, 4, 2]), (9, 0, [4, 4]), (9, None, [4, 4, 1])]
)
def test_tensor_batches(count, seed, sizes):
    batches = TensorBatches(torch.arange(count), -torch.arange(count), 4, seed)
    assert [len(x) for x, _ in batches] == sizes and len(batches) == len(sizes)
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    assert len(inputs.unique()) == sum(sizes) and torch.equal(inputs, -targets)
