"""The stored state of one study. It is an append-only log, and every decision about it is the ledger's."""

import secrets
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from fedshot.errors import FedshotError, InputError

STATE_VERSION = 1

SCHEMA = (
    """CREATE TABLE fedshot_study (
        version INTEGER NOT NULL,
        run BIGINT NOT NULL,       -- random: tells this state from another of the same study
        workers INTEGER NOT NULL,  -- signals in the log
        plans INTEGER NOT NULL,
        stage INTEGER NOT NULL
    )""",
    """CREATE TABLE fedshot_plans (
        wave INTEGER PRIMARY KEY,
        plan BYTEA NOT NULL,
        tally BYTEA                -- unused, but part of state version 1
    )""",
    # A row holds many signals: a row for each is ten times slower.
    """CREATE TABLE fedshot_signals (
        start INTEGER PRIMARY KEY, -- signals in the rows before this one
        wave INTEGER NOT NULL,
        workers BYTEA NOT NULL,    -- ids, each followed by a zero byte
        payloads BYTEA NOT NULL
    )""",
    # What is left of fedshot_signals once it is erased.
    "CREATE TABLE fedshot_counted (start INTEGER PRIMARY KEY, wave INTEGER NOT NULL, workers BYTEA NOT NULL)",
    "CREATE TABLE fedshot_result (result BYTEA NOT NULL)",
)

# The stages of a study. A closed one takes no signal; a frozen one also has its result.
OPEN, CLOSED, FROZEN = range(3)


class StoreError(FedshotError):
    """The state cannot be read or written just now. The transaction may or may not have been committed."""


class Head(NamedTuple):
    run: int
    workers: int
    plans: int
    stage: int


class Entry(NamedTuple):
    start: int
    wave: int
    workers: bytes
    payloads: bytes | None  # None once erased


class Store(ABC):
    """For one thread at a time. Everything but `scrub` and `close` is called inside a `transaction`."""

    name: str  # for messages; never holds a password
    EMPTY_SIGNALS: str

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """Runs alone among all replicas, and is on disk when it ends. Raises StoreError otherwise."""

    @abstractmethod
    def exists(self) -> bool:
        """Whether a study is stored."""

    @abstractmethod
    def scrub(self) -> None:
        """Remove what `freeze` erased from wherever the database may still hold a copy."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _run(self, statement: str, *values: object) -> list[Any]:
        """The rows of a statement with `?` for each value."""

    def create(self, plan: bytes) -> None:
        for statement in SCHEMA:
            self._run(statement)
        run = 1 + secrets.randbits(62)
        self._run("INSERT INTO fedshot_study VALUES (?, ?, 0, 0, ?)", STATE_VERSION, run, OPEN)
        self.add_plan(0, plan)

    def check_version(self) -> None:
        [(version,)] = self._run("SELECT version FROM fedshot_study")
        if version != STATE_VERSION:
            raise InputError(
                f"{self.name} has state version {version}, and this fedshot reads {STATE_VERSION}"
            )

    def head(self) -> Head:
        return Head(*self._run("SELECT run, workers, plans, stage FROM fedshot_study")[0])

    def plans(self, first: int = 0) -> list[bytes]:
        rows = self._run("SELECT plan FROM fedshot_plans WHERE wave >= ? ORDER BY wave", first)
        return [plan for (plan,) in rows]

    def add_plan(self, wave: int, plan: bytes) -> None:
        self._run("INSERT INTO fedshot_plans VALUES (?, ?, NULL)", wave, plan)
        self._run("UPDATE fedshot_study SET plans = ?", wave + 1)

    def entries(self, start: int, stop: int) -> list[Entry]:
        """Those that start in this range, in order."""
        rows = self._run(
            """SELECT start, wave, workers, payloads FROM fedshot_signals WHERE start >= ? AND start < ?
            UNION ALL SELECT start, wave, workers, NULL FROM fedshot_counted WHERE start >= ? AND start < ?
            ORDER BY start""",
            *(start, stop) * 2,
        )
        return list(map(Entry._make, rows))

    def append(self, entry: Entry, signals: int) -> None:
        self._run("INSERT INTO fedshot_signals VALUES (?, ?, ?, ?)", *entry)
        self._run("UPDATE fedshot_study SET workers = ?", entry.start + signals)

    def mark_closed(self) -> None:
        self._run("UPDATE fedshot_study SET stage = ? WHERE stage = ?", CLOSED, OPEN)

    def freeze(self, result: bytes, *, erase: bool) -> None:
        self._run("INSERT INTO fedshot_result VALUES (?)", result)
        self._run("UPDATE fedshot_study SET stage = ?", FROZEN)
        if erase:
            # Emptying a whole table frees every page of it. An UPDATE would leave old bytes behind.
            self._run("INSERT INTO fedshot_counted SELECT start, wave, workers FROM fedshot_signals")
            self._run(self.EMPTY_SIGNALS)

    def result(self) -> bytes | None:
        rows = self._run("SELECT result FROM fedshot_result")
        return rows[0][0] if rows else None
