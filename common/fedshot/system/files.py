"""Reading a file of bounded size, and writing one that only its owner may read."""

import os
import tempfile
from pathlib import Path

from fedshot.errors import InputError


def read_at_most(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(error.strerror) from None
    if len(content) > limit:
        raise InputError(f"the file is larger than the limit of {limit} bytes")
    return content


def write_private(path: Path, content: bytes) -> None:
    """All of the content or none of it, on disk before this returns."""
    if path.exists() and not path.is_file():  # a pipe or a device, such as a radio's, must not be replaced
        path.write_bytes(content)
        return
    path = path.resolve()
    descriptor, draft = tempfile.mkstemp(dir=existing_folder(path), prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def existing_folder(path: Path) -> Path:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    return path.parent
