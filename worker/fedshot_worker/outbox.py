"""Signals are saved here before they leave, so that no retry or rerun releases a second one."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from sqlite3 import Connection

import msgspec
import numpy as np

from fedshot.arrays import Bools, Ids, Ints, Words
from fedshot.models.rows import Rows
from fedshot.protocol.digests import worker_digests
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import Signals
from fedshot_worker.outbox_file import SCHEMA, Entry, Log, migrate
from fedshot_worker.storage import explained_failures, open_database, storage_folder

ADVICE_ON_DAMAGE = (
    "restore it, or delete it to have new signals made, which under an epsilon spends that privacy again"
)


def outbox_path(folder: str | Path | None, plan: Plan, run: int) -> Path:
    """One file for each study.

    A study that is served afresh is a new run, with new signals. Not so with an epsilon, which is spent once
    whatever the aggregator says.
    """
    key = msgspec.json.encode([plan.study, 0 if plan.study.epsilon else run], order="sorted")
    return storage_folder(folder) / f"{hashlib.sha256(key).hexdigest()[:24]}.db"


def digests_of_terms(rows: Rows) -> Words:
    """For rows that come from no table, and for signals that version 1 of the outbox saved."""
    return worker_digests([*rows.x.T, *rows.columns.values()], rows.starts)


class Outbox:
    """The saved signals of some workers. Any number of processes may share the file, and even the workers.

    A replacement is saved beside the signal that it replaces, since the aggregator may hold on to either.
    """

    def __init__(self, path: Path, connection: Connection, ids: Ids, rows: Rows, digests: Words) -> None:
        self.made = np.zeros(len(ids), np.int64)  # how many signals each worker has
        self.up_to_date = np.zeros(len(ids), bool)  # whether one of them is of its present rows
        self._path, self._connection, self._log = path, connection, Log(connection)
        self._ids, self._rows, self._digests = ids, rows, digests
        self._found: list[tuple[Ints, Signals]] = []  # with the workers' positions
        self._chosen = np.full(len(ids), -1)  # for each worker, a place in that list

    @classmethod
    @contextmanager
    def open(cls, path: Path, ids: Ids, rows: Rows, digests: Words) -> Iterator["Outbox"]:
        with explained_failures(path, ADVICE_ON_DAMAGE):
            connection = open_database(path, SCHEMA)
        with closing(connection):
            outbox = cls(path, connection, ids, rows, digests)
            with explained_failures(path, ADVICE_ON_DAMAGE):
                migrate(connection)
                with connection:
                    connection.execute("BEGIN")
                    outbox._catch_up()
            yield outbox

    @property
    def changed(self) -> Bools:
        """The workers that have signals, and all of them of other rows."""
        return (self.made > 0) & ~self.up_to_date

    def saved(self, workers: Bools) -> Iterator[tuple[Ints, Signals]]:
        """What other runs saved for these: each one's signal of its present rows, or else its latest."""
        for place, (positions, signals) in enumerate(self._found):
            wanted = workers[positions] & (self._chosen[positions] == place)
            if wanted.any():
                yield positions[wanted], signals.select(wanted)

    def save(self, signals: Signals, positions: Ints) -> bool:
        """False, with nothing saved, if another process has just saved a signal for any of the workers."""
        with explained_failures(self._path, ADVICE_ON_DAMAGE), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            if self._catch_up():
                return False
            self._log.append(Entry(signals, self._digests[positions]))
        self.made[positions] += 1
        self.up_to_date[positions] = True
        return True

    def _catch_up(self) -> bool:
        """Reads what is new in the file, and says whether any of it is for these workers."""
        known = len(self._found)
        for entry in self._log.read_new(self._has_id_between):
            order, ids = self._sorted
            theirs = np.array(entry.signals.ids)
            places = np.minimum(np.searchsorted(ids, theirs), len(ids) - 1)
            if not (ours := ids[places] == theirs).any():
                continue
            positions = order[places[ours]]
            digests = self._digests_of_terms if entry.migrated else self._digests
            same_rows = entry.digests[ours] == digests[positions]
            self._chosen[positions[same_rows | ~self.up_to_date[positions]]] = len(self._found)
            self._found.append((positions, entry.signals.select(ours)))
            self.made[positions] += 1
            self.up_to_date[positions] |= same_rows
        return len(self._found) > known

    def _has_id_between(self, lowest: bytes, highest: bytes) -> bool:
        own_lowest, own_highest = self._id_range
        return own_lowest <= highest and lowest <= own_highest

    @cached_property
    def _id_range(self) -> tuple[bytes, bytes]:
        _, ids = self._sorted
        return bytes(ids[0]), bytes(ids[-1])

    @cached_property
    def _sorted(self) -> tuple[Ints, Ids]:
        """A fleet's first run finds no entries, and so never sorts."""
        order = np.argsort(self._ids, kind="stable")
        return order, self._ids[order]

    @cached_property
    def _digests_of_terms(self) -> Words:
        return digests_of_terms(self._rows)
