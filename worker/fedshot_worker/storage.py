"""The SQLite files in which workers and relays keep signals: where they are, and how damage is met."""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import msgspec

from fedshot.errors import FedshotError
from fedshot.system.database import open_private_database

BUSY_SECONDS = 120
# Our statements are fixed, so a plain SQLITE_ERROR means that a table or a column has gone.
SIGNS_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class Damaged(Exception):
    """A file does not hold what was written to it."""


def storage_folder(chosen: str | Path | None) -> Path:
    if chosen is not None:
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "fedshot")
    except RuntimeError:
        raise FedshotError("there is no home folder to save signals in; choose one with --outbox") from None


def open_database(path: Path, schema: Sequence[str]) -> sqlite3.Connection:
    """A file that exists is never given the schema, so one that was cut to nothing is not taken for new."""
    if not path.exists():
        try:
            _create(path, schema)
        except (OSError, sqlite3.OperationalError):
            if not path.exists():  # else another process was first, and has taken the lock's file away
                raise
    connection = open_private_database(path, BUSY_SECONDS)
    connection.text_factory = bytes  # damage must reach a checksum, and not stop at a decoder
    try:
        with connection:
            connection.execute("BEGIN")
            [(pages,)] = connection.execute("PRAGMA page_count")
            [(page_size,)] = connection.execute("PRAGMA page_size")
            if not 0 < pages * page_size <= path.stat().st_size:  # SQLite would fill a page up with zeros
                raise Damaged("it is cut short")
    except BaseException:
        connection.close()
        raise
    return connection


def _create(path: Path, schema: Sequence[str]) -> None:
    """The file appears whole, and once, however many processes race. SQLite's lock works on any system."""
    lock_path, draft = path.with_name(f".{path.name}.lock"), path.with_name(f".{path.name}.draft")
    with closing(open_private_database(lock_path, BUSY_SECONDS)) as lock:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        if not path.exists():
            draft.unlink(missing_ok=True)
            with closing(open_private_database(draft, BUSY_SECONDS)) as connection:
                connection.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {'; '.join(schema)}; COMMIT")
            draft.replace(path)
    with suppress(OSError):  # another process may have removed it, or still have it open
        lock_path.unlink()


def require_sound_pages(connection: sqlite3.Connection) -> None:
    if connection.execute("PRAGMA quick_check(1)").fetchall() != [(b"ok",)]:
        raise Damaged("its pages do not fit together")


def checksum_of(*values: object, start: int = 0) -> int:
    """A CRC-32 that takes values of any type, since damage can change a column's type too."""
    return zlib.crc32(msgspec.msgpack.encode(values), start)


@contextmanager
def explained_failures(path: Path, advice_on_damage: str) -> Iterator[None]:
    try:
        yield
    except (Damaged, UnicodeDecodeError, sqlite3.DatabaseError, OSError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if isinstance(error, Damaged | UnicodeDecodeError) or code in SIGNS_OF_DAMAGE:
            raise FedshotError(f"{path} is damaged ({error}); {advice_on_damage}") from None
        raise FedshotError(f"cannot save signals in {path}: {error}; choose a folder with --outbox") from None
