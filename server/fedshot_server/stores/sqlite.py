"""A study in one file, for one aggregator."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import filelock

from fedshot.errors import FedshotError, InputError
from fedshot.system.database import open_private_database
from fedshot_server.stores.base import Store, StoreError

BUSY_SECONDS = 5
SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA secure_delete = ON;   -- freed pages are zeroed
    PRAGMA temp_store = MEMORY;  -- no copy of a page in a temporary folder, which a container may lack
"""


class SqliteStore(Store):
    EMPTY_SIGNALS = "DELETE FROM fedshot_signals"

    def __init__(self, path: Path, serving: bool) -> None:
        self.name = str(path)
        if path.is_dir():
            raise InputError(f"{path} is a folder; the state is a file, such as {path / 'state.db'}")
        if not serving and not path.exists():
            raise InputError(f"{path}: no such state file")
        self._begin = "BEGIN IMMEDIATE" if serving else "BEGIN"
        with ExitStack() as resources, self._failures():
            self._connection = resources.enter_context(closing(open_private_database(path, BUSY_SECONDS)))
            if not self.exists() and self._run("SELECT 1 FROM sqlite_master"):
                raise InputError(f"{path} is a database, but not the state of a study")
            if serving:
                try:
                    resources.enter_context(
                        filelock.FileLock(f"{path.resolve()}-lock", 0, mode=0o600, thread_local=False)
                    )
                except filelock.Timeout:
                    raise FedshotError(f"another aggregator is using {path}") from None
                self._connection.executescript(SETTINGS)
            self._resources = resources.pop_all()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._failures(), self._connection:
            self._run(self._begin)
            yield

    def exists(self) -> bool:
        return bool(self._run("SELECT 1 FROM sqlite_master WHERE name = 'fedshot_study'"))

    def scrub(self) -> None:
        # secure_delete zeroed the freed pages, but only in the write-ahead log, which also holds old ones.
        with self._failures():
            [(busy, _, _)] = self._run("PRAGMA wal_checkpoint(TRUNCATE)")
        if busy:
            raise StoreError(f"another program is reading {self.name}, so its signals are not erased yet")

    def close(self) -> None:
        self._resources.close()

    def _run(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise InputError(f"{self.name} is not the state of a study") from None
            raise StoreError(f"cannot use {self.name}: {error}") from None
