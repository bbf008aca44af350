"""Writing a file so that readers see either all of it or what was there before."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a temporary file beside `path`, which takes its place if the block succeeds."""
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {destination.parent}")
    temporary = destination.with_name(f".{uuid.uuid4().hex}.tmp")
    temporary.touch()
    try:
        # Keep the old file's permissions, or the usual ones. Safetensors would set its own.
        mode = (destination if destination.is_file() else temporary).stat().st_mode
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: PathLike, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
