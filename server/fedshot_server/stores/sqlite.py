"""A study in a SQLite database, for one aggregator."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import filelock

from fedshot.errors import FedshotError, InputError
from fedshot.system.database import open_private_database
from fedshot_server.stores.base import Busy, Damaged, Store, StoreError
from fedshot_server.stores.sqlite_files import LOG_BYTES, identity, log_of, pad_log, require_whole, size_of

BUSY_SECONDS = 5
ERASING = """
    PRAGMA secure_delete = ON;   -- freed pages are zeroed
    PRAGMA temp_store = MEMORY;  -- no copy of a page in a temporary folder, which a container may lack
"""
SERVING = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = {LOG_BYTES};
    PRAGMA wal_autocheckpoint = 0;  -- each merge must leave the mark: see sqlite_files.py
    PRAGMA busy_timeout = 100;      -- only a wipe waits for readers, and signals wait for it
"""


class SqliteStore(Store):
    def __init__(self, path: Path, serving: bool) -> None:
        self.name = str(path)
        if path.is_dir():
            raise InputError(f"{path} is a folder; the state is a file, such as {path / 'state.db'}")
        if not serving and not path.exists():
            raise InputError(f"{path}: no such state file")
        require_whole(path)
        self._path, self._log = path.resolve(), log_of(path)
        self._begin = "BEGIN IMMEDIATE" if serving else "BEGIN"
        self._open_files: dict[Path, tuple[int, int] | None] = {}  # while serving, with their identities
        self._merge_above = 0  # bytes of log
        with ExitStack() as resources, self._failures():
            connection = open_private_database(path, BUSY_SECONDS) if serving else self._open_to_read()
            self._connection = resources.enter_context(closing(connection))
            if not self.exists() and self.run("SELECT 1 FROM sqlite_master"):
                raise InputError(f"{path} is a database, but not the state of a study")
            if serving:
                try:
                    resources.enter_context(
                        filelock.FileLock(f"{self._path}-lock", 0, mode=0o600, thread_local=False)
                    )
                except filelock.Timeout:
                    raise FedshotError(f"another aggregator is using {path}") from None
                self._connection.executescript(ERASING)
            self._resources = resources.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._failures():
            self._require_in_place()
            with self._connection:
                self.run(self._begin)
                yield
            self._require_in_place()
            # Before the commit is acknowledged, since a cut would not be noticed beyond the mark.
            if self._open_files and size_of(self._log) > self._merge_above:
                self._merge_log()

    def run(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    def exists(self) -> bool:
        return bool(self.run("SELECT 1 FROM sqlite_master WHERE name = 'fedshot_study'"))

    def reserve(self, tables: Sequence[str]) -> None:
        """A writer never waits for readers."""

    def empty(self, table: str) -> None:
        self.run(f"DELETE FROM {table}")

    def wipe_log(self) -> None:
        with self._failures():
            [(busy, _, _)] = self.run("PRAGMA wal_checkpoint(TRUNCATE)")  # which also clears the mark
            self._merge_log()
            if busy:
                raise Busy(f"another program, such as a backup, is reading {self.name}")

    def start_serving(self) -> None:
        with self._failures():
            self._connection.executescript(SERVING)
            self.exists()  # the first read makes the log's file
            self._merge_log()
        self._open_files = {path: identity(path) for path in (self._path, self._log)}

    def close(self) -> None:
        self._resources.close()

    def _open_to_read(self) -> sqlite3.Connection:
        """With no log there is no writer. `immutable` then makes no file, so the folder may be read-only."""
        mode = "mode=ro" if self._log.exists() else "immutable=1"
        return sqlite3.connect(f"{self._path.as_uri()}?{mode}", timeout=BUSY_SECONDS, uri=True)

    def _merge_log(self) -> None:
        """Copy the log into the database, with the mark. A reader may keep the log from starting anew."""
        self.run(f"PRAGMA user_version = {pad_log(self._log)}")
        try:
            self.run("PRAGMA wal_checkpoint(PASSIVE)")
        finally:  # or a clean stop would leave the mark, and no log
            self.run("PRAGMA user_version = 0")
        self._merge_above = max(LOG_BYTES, size_of(self._log))

    def _require_in_place(self) -> None:
        """SQLite would go on writing to a file that no restart can find."""
        for path, opened in self._open_files.items():
            if identity(path) != opened:
                # The database, wherever it is now, gets all that was acknowledged.
                self.run("PRAGMA wal_checkpoint(TRUNCATE)")
                self._merge_above = -1  # it needs the mark again, if it is put back
                raise StoreError(f"{path} was moved, removed or replaced; put it back, or restart")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:  # of a message from SQLite that quotes the damage
            raise Damaged(self.name, "its list of tables cannot be read") from None
        except sqlite3.DatabaseError as error:
            # An error of Python's own has no code. It is about bytes that are not text, and quotes them.
            if getattr(error, "sqlite_errorname", "SQLITE_CORRUPT").startswith("SQLITE_CORRUPT"):
                raise Damaged(self.name, "SQLite cannot read all of it") from None
            raise StoreError(f"cannot use {self.name}: {error}") from None
