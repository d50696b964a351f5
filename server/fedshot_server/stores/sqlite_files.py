"""A SQLite state is two files: the database, and a write-ahead log that holds its latest commits.

SQLite opens the first without the second, and silently goes back in time. So while an aggregator serves, the
database's header carries a mark, and the commit that clears the mark is in the log. Whoever reads both
files, or merges them, sees no mark.
"""

from pathlib import Path

from fedshot.errors import InputError
from fedshot_server.stores.base import Damaged

NEEDS_LOG = 1  # the mark, as `PRAGMA user_version`

# Of the header: https://www.sqlite.org/fileformat.html
MAGIC = b"SQLite format 3\0"
HEADER_BYTES = 100
PAGE_SIZE, WRITE_VERSION, USER_VERSION = slice(16, 18), slice(18, 19), slice(60, 64)
USES_LOG = b"\2"


def log_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def require_whole(path: Path) -> None:
    """Refuses a database that was cut short or parted from its log. SQLite must not have opened it yet."""
    log = log_of(path)
    size = size_of(path)
    if size_of(log):
        if not size:
            raise InputError(
                f"{path} is missing, but its log is here; put it back, or remove {log.name} to start afresh"
            )
        return
    if not size:
        return
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header.startswith(MAGIC):
        raise InputError(f"{path} is not the state of a study")
    page_size = int.from_bytes(header[PAGE_SIZE])
    if not page_size or size % page_size:
        raise Damaged(str(path), "it is cut short")
    # Before there was a mark, all of a short study was in the log, and the database was one empty page.
    is_marked = int.from_bytes(header[USER_VERSION]) == NEEDS_LOG or size == page_size
    if header[WRITE_VERSION] == USES_LOG and is_marked:
        raise InputError(
            f"{path} was copied or moved without {log.name}, which holds its latest signals; "
            "put that file beside it, or restore a backup"
        )


def identity(path: Path) -> tuple[int, int] | None:
    """Which file this path leads to, if any."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
