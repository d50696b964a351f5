"""Signals are saved here before they leave, so that no retry or rerun releases a second one."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from fedshot.arrays import ROWS_IN_CACHE, Bools, Ids, Ints, Words
from fedshot.errors import FedshotError
from fedshot.models.rows import Rows
from fedshot.protocol.noise import mix
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import Signals, join_ids, split_ids
from fedshot.system.database import open_private_database

BUSY_SECONDS = 120

SCHEMA = """CREATE TABLE IF NOT EXISTS saved_v1 (
    number INTEGER PRIMARY KEY,
    lowest BLOB,   -- the range of the ids, so that one worker need not read a fleet's signals
    highest BLOB,
    plan BLOB,     -- the fingerprint
    bits INTEGER,
    workers BLOB,  -- ids, each followed by a zero byte
    payloads BLOB,
    digests BLOB   -- of each worker's rows
)"""


def outbox_path(folder: str | Path | None, plan: Plan, run: int) -> Path:
    """One file for each study.

    A study that is served afresh is a new run, with new signals. Not so with an epsilon, which is spent once
    whatever the aggregator says.
    """
    if folder is None:
        try:
            folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "fedshot")
        except RuntimeError:
            raise FedshotError(
                "there is no home folder to save signals in; choose one with --outbox"
            ) from None
    key = msgspec.json.encode([plan.study, 0 if plan.study.epsilon else run], order="sorted")
    return Path(folder, f"{hashlib.sha256(key).hexdigest()[:24]}.db")


def row_digests(rows: Rows) -> Words:
    """64 bits for each worker, to notice that its rows have changed."""
    digests = np.zeros(len(rows.x), np.uint64)
    columns = [*rows.x.T, *rows.columns.values()]
    for first in range(0, len(digests), ROWS_IN_CACHE):  # so that the rows stay in cache for every column
        own = digests[first : first + ROWS_IN_CACHE]
        for column in columns:
            bits = np.asarray(column[first : first + ROWS_IN_CACHE], np.float64).view(np.uint64)
            own += bits + np.uint64(1)
            mix(own)
    return np.add.reduceat(digests, rows.starts)


@dataclass(frozen=True)
class Saved:
    signals: Signals
    changed: Bools  # which of the workers now have other rows


class Outbox:
    """The saved signals of some workers. Any number of processes may share the file, and even the workers."""

    def __init__(self, path: Path, ids: Ids, digests: Words) -> None:
        self.unsaved = np.ones(len(ids), bool)
        self._path, self._ids, self._digests = path, ids, digests
        self._seen = 0
        with self._failures():
            self._connection = open_private_database(path, BUSY_SECONDS)
            self._connection.execute(SCHEMA)

    def close(self) -> None:
        self._connection.close()

    def earlier(self) -> Iterator[Saved]:
        """What another run has saved for these workers, each signal once."""
        while True:
            with self._failures():
                found = self._next_found()
            if found is None:
                return
            self._seen, positions, saved = found
            self.unsaved[positions] = False
            yield saved

    def save(self, signals: Signals, positions: Ints) -> bool:
        """False, with nothing saved, if there are `earlier` signals to take first."""
        with self._failures(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            if self._next_found() is not None:
                return False
            cursor = self._connection.execute(
                "INSERT INTO saved_v1 VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                (
                    min(signals.ids),
                    max(signals.ids),
                    signals.plan.to_bytes(8),
                    signals.bits,
                    join_ids(signals.ids),
                    signals.payloads,
                    self._digests[positions].astype("<u8").tobytes(),
                ),
            )
        self._seen = cursor.lastrowid or 0
        self.unsaved[positions] = False
        return True

    def _next_found(self) -> tuple[int, Ints, Saved] | None:
        """The first unseen row that has any of these workers: its number, their positions and signals."""
        execute = self._connection.execute
        if not execute("SELECT 1 FROM saved_v1 WHERE number > ? LIMIT 1", [self._seen]).fetchall():
            return None  # the usual case, which needs no sorting
        order, ids = self._sorted
        while rows := execute(
            """SELECT number, plan, bits, workers, payloads, digests FROM saved_v1
            WHERE number > ? AND highest >= ? AND lowest <= ? ORDER BY number LIMIT 1""",
            (self._seen, bytes(ids[0]), bytes(ids[-1])),
        ).fetchall():
            [(number, plan, bits, workers, payloads, digests)] = rows
            signals = Signals(int.from_bytes(plan), bits, split_ids(workers), payloads)
            theirs = np.array(signals.ids)
            places = np.minimum(np.searchsorted(ids, theirs), len(ids) - 1)
            if (ours := ids[places] == theirs).any():
                positions = order[places[ours]]
                changed = np.frombuffer(digests, "<u8")[ours] != self._digests[positions]
                return number, positions, Saved(signals.select(ours), changed)
            self._seen = number
        return None

    @cached_property
    def _sorted(self) -> tuple[Ints, Ids]:
        order = np.argsort(self._ids, kind="stable")
        return order, self._ids[order]

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise FedshotError(
                f"cannot save signals in {self._path}: {error}; choose a folder with --outbox"
            ) from None
