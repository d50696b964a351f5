"""A SQLite state is two files: the database, and a write-ahead log that holds its latest commits.

SQLite opens the first without the second, or with only the start of it, and silently goes back in time. So
while an aggregator serves, the log's file is kept at its full size, and the database's header carries that
size as a mark. The commit that clears the mark is in the log: whoever reads both files, or merges them, sees
no mark.
"""

import os
from contextlib import suppress
from pathlib import Path

from fedshot.errors import InputError
from fedshot_server.stores.base import Damaged

LOG_BYTES = 4 << 20  # past this, the log is merged into the database, as SQLite would by itself

# Of the header: https://www.sqlite.org/fileformat.html
MAGIC = b"SQLite format 3\0"
HEADER_BYTES = 100
PAGE_SIZE, WRITE_VERSION, USER_VERSION = slice(16, 18), slice(18, 19), slice(60, 64)
USES_LOG = b"\2"


def log_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def pad_log(log: Path) -> int:
    """Returns the mark: the size below which the log's file will not fall. SQLite ignores the zeros."""
    if size_of(log) < LOG_BYTES:
        with suppress(OSError):  # a full disk leaves a smaller mark
            os.truncate(log, LOG_BYTES)
    return max(1, min(size_of(log), LOG_BYTES))


def require_whole(path: Path) -> None:
    """Refuses a database that was cut short or parted from its log. SQLite must not have opened it yet."""
    log = log_of(path)
    size = size_of(path)
    if not size:
        if size_of(log):
            raise InputError(
                f"{path} is missing, but its log is here; put it back, or remove {log.name} to start afresh"
            )
        return
    if size_of(log) >= LOG_BYTES:
        return  # an aggregator may be running in this process, and closing the file would drop its locks
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if not header.startswith(MAGIC):
        raise InputError(f"{path} is not the state of a study")
    page_size, log_size = int.from_bytes(header[PAGE_SIZE]), size_of(log)
    if not log_size and (not page_size or size % page_size):  # a log may hold the rest of the last page
        raise Damaged(str(path), "it is cut short")
    if header[WRITE_VERSION] != USES_LOG:
        return
    mark = int.from_bytes(header[USER_VERSION])
    # Before there was a mark, all of a short study was in the log, and the database was one empty page.
    if not log_size and (mark or size == page_size):
        raise InputError(
            f"{path} was copied or moved without {log.name}, which holds its latest signals; "
            "put that file beside it, or restore a backup"
        )
    if log_size < mark:
        raise Damaged(str(path), f"{log.name}, which holds its latest signals, is cut short")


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
