"""Which files of an image folder are for training and for test, and of which class."""

import os
import re
import unicodedata
from pathlib import Path

HELD_OUT_EVERY = 5
# A split's name has one of these words, as in "Training" or "seg_test". Earlier ones are preferred.
TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing", "val", "valid", "validation")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
SUFFIXES |= {".ppm", ".pgm", ".avif", ".heic"}

FilesByClass = dict[str, list[Path]]


def split_files(root: Path) -> tuple[FilesByClass, FilesByClass]:
    """The classes may lie under folders for the splits. If not, every fifth image is for test."""
    folders = _by_subfolder(root)
    trains, tests = (_named(folders, words) for words in (TRAIN_WORDS, TEST_WORDS))
    others = sorted(folders.keys() - {*trains, *tests})
    # A class may be called "train" too, but it holds images rather than classes.
    inside = {name: _by_subfolder(_folder_of(folders[name][0], root)) for name in trains + tests}
    trains = [name for name in trains if len(inside[name]) > 1]
    if not trains:
        if folders and not others:
            raise ValueError(
                f"{', '.join(folders)} in {root} are named as splits, but none is a training split "
                "with a folder for each of two classes"
            )
        return _hold_out(folders)
    if len(trains) > 1 or (others and not tests):
        raise ValueError(
            f"{trains[0]} in {root} may be the training split, or a class beside "
            f"{(trains[1:] + others)[0]}; pass the folder that holds the classes, or rename it"
        )
    train = inside[trains[0]]
    # Unlabelled images lie in the split itself, or in a folder that is no class.
    test = next((inside[name] for name in tests if inside[name].keys() & train.keys()), None)
    if test is None and not any(len(inside[name]) > 1 for name in tests):
        return _hold_out(train)
    test = test or max((inside[name] for name in tests), key=len)
    if unknown := sorted(test.keys() - train.keys()):
        raise ValueError(f"class {unknown[0]!r} has test images but no training images in {root}")
    return train, test


def _hold_out(classes: FilesByClass) -> tuple[FilesByClass, FilesByClass]:
    test = {name: files[1::HELD_OUT_EVERY] for name, files in classes.items()}
    return {name: sorted(set(files) - set(test[name])) for name, files in classes.items()}, test


def _named(folders: FilesByClass, words: tuple[str, ...]) -> list[str]:
    pairs = ((word, name) for word in words for name in folders)
    return list(dict.fromkeys(n for word, n in pairs if word in re.split("[^a-z]+", n.lower())))


def _folder_of(file: Path, root: Path) -> Path:
    return root / file.relative_to(root).parts[0]


def _is_visible(name: str) -> bool:
    """False for what macOS, Jupyter and the like leave behind."""
    return not name.startswith((".", "__MACOSX"))


def _by_subfolder(root: Path) -> FilesByClass:
    found: FilesByClass = {}
    for folder in sorted(root.iterdir()):
        if folder.is_dir() and _is_visible(folder.name) and (files := images_in(folder)):
            # macOS spells accents with two code points where other systems use one.
            found.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(files)
    return found


def images_in(folder: Path) -> list[Path]:
    """Links are followed, but never to a folder above this one, or to one a second time."""
    files: list[Path] = []
    seen = {parent.resolve() for parent in folder.absolute().parents}
    for path, subfolders, names in os.walk(folder, followlinks=True):
        is_new = Path(path).resolve() not in seen
        seen.add(Path(path).resolve())
        subfolders[:] = sorted(filter(_is_visible, subfolders)) if is_new else []
        files += (Path(path, name) for name in names if is_new and _is_visible(name))
    return sorted(file for file in files if file.suffix.lower() in SUFFIXES)
