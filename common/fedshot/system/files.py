"""Files of the service: plan files, and those that only their owner may read."""

import os
import sqlite3
import tempfile
from pathlib import Path

from fedshot import limits
from fedshot.errors import InputError
from fedshot.protocol.plan import Plan


def read_plan(path: str | Path) -> Plan:
    try:
        return Plan.from_bytes(read_at_most(Path(path), limits.MAX_PLAN_BYTES))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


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
    descriptor, draft = tempfile.mkstemp(dir=_existing_folder(path), prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def open_private_database(path: Path, timeout: float) -> sqlite3.Connection:
    """A SQLite connection whose commits survive a power cut. Its journals inherit the file's mode."""
    _existing_folder(path)
    if not path.exists():
        path.touch(0o600)
    elif path.is_file() and path.stat().st_size == 0:
        path.chmod(0o600)
    connection = sqlite3.connect(path.resolve(), timeout, isolation_level=None, check_same_thread=False)
    connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
    return connection


def _existing_folder(path: Path) -> Path:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    return path.parent
