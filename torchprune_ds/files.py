"""Writing a file so that readers see either all of it or what was there before."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock
from safetensors import SafetensorError

PathLike = str | os.PathLike[str]

# Each write has a hidden folder, and holds a lock in it for as long as its process lives.
WORKSPACE = ".torchprune_ds-writing-"


def check_writable(path: PathLike) -> Path:
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {destination.parent}")
    if destination.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder; give a file name")
    return destination


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file beside `path`, which takes its place if the block succeeds."""
    destination = check_writable(path)
    with _place_beside(destination, path) as temporary:
        temporary.touch()
        # Keep the old file's permissions, or the usual ones. Safetensors would set its own.
        mode = (destination if destination.is_file() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(destination)


def check_new_folder(path: PathLike) -> Path:
    destination = Path(path).resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"cannot write {path}: it exists; name a new or empty folder")
    nearest = next(folder for folder in destination.parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PermissionError(f"cannot write {path}: no folder can be made in {nearest}")
    return destination


@contextlib.contextmanager
def creating_folder(path: PathLike) -> Iterator[Path]:
    """Yield a temporary folder, which becomes `path` if the block succeeds."""
    destination = check_new_folder(path)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with _place_beside(destination, path) as temporary:
        temporary.mkdir()
        yield temporary
        if not destination.exists():
            temporary.rename(destination)
            return
        # The empty folder stays, as it may be a mount or someone's working directory.
        for entry in temporary.iterdir():
            shutil.move(entry, destination)


@contextlib.contextmanager
def _place_beside(destination: Path, path: PathLike) -> Iterator[Path]:
    _clear_killed_writes(destination.parent)
    workspace = Path(tempfile.mkdtemp(prefix=WORKSPACE, dir=destination.parent))
    try:
        with filelock.FileLock(workspace / "lock"):
            yield workspace / "content"
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _clear_killed_writes(folder: Path) -> None:
    # A writer makes its file only once it holds the lock.
    for content in list(folder.glob(f"{WORKSPACE}*/content")):
        with contextlib.suppress(OSError):
            with filelock.FileLock(content.with_name("lock"), timeout=0):
                pass
            shutil.rmtree(content.parent)


def write_atomically(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
