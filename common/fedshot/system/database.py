"""SQLite files that only their owner may read."""

import sqlite3
from pathlib import Path

from fedshot.system.files import existing_folder


def open_private_database(path: Path, timeout: float) -> sqlite3.Connection:
    """A SQLite connection whose commits survive a power cut. Its journals inherit the file's mode."""
    existing_folder(path)
    if not path.exists():
        path.touch(0o600)
    elif path.is_file() and path.stat().st_size == 0:
        path.chmod(0o600)
    connection = sqlite3.connect(
        path.resolve(), timeout=timeout, isolation_level=None, check_same_thread=False
    )
    connection.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
    return connection
