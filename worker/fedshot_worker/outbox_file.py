"""An outbox on disk: a log that only grows, with a checksum on each entry and one on the list of them."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Words
from fedshot.protocol.wire import Signals, payload_bytes, split_ids
from fedshot_worker.storage import Damaged, checksum_of, require_sound_pages

SCHEMA = (
    """CREATE TABLE entries_v2 (
        number INTEGER PRIMARY KEY,
        lowest BLOB,       -- the range of the ids, so that one worker need not read a fleet's signals
        highest BLOB,
        checksum INTEGER,  -- of the next three
        migrated INTEGER,
        digests BLOB,
        signals BLOB       -- a SubmitBatchRequest
    )""",
    "CREATE TABLE listing (checksum INTEGER)",  # of every entry's first four columns, so that none can vanish
    "INSERT INTO listing VALUES (0)",
    # An older release fails on this. Without it, that would find no signal and make a second one.
    "CREATE VIEW saved_v1 AS SELECT 'see entries_v2'",
)


@dataclass(frozen=True)
class Entry:
    signals: Signals
    digests: Words  # of the rows from which each was made
    migrated: bool = False  # from version 1, whose digests are of the model's terms and not of the table


class Log:
    """Call the methods inside a transaction, and `read_new` before `append`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._execute = connection.execute
        self._last_number = 0
        self._listing_checksum = 0

    def read_new(self, is_wanted: Callable[[bytes, bytes], bool]) -> list[Entry]:
        """The entries since the last call, as far as they are wanted, given their lowest and highest id."""
        listed = self._execute(
            "SELECT number, lowest, highest, checksum FROM entries_v2 WHERE number > ? ORDER BY number",
            [self._last_number],
        ).fetchall()
        for row in listed:
            self._note(*row)
        if self._execute("SELECT checksum FROM listing").fetchall() != [(self._listing_checksum,)]:
            raise Damaged("its list of signals fails its checksum")
        return [
            self._read(number, checksum)
            for number, lowest, highest, checksum in listed
            if is_wanted(lowest, highest)
        ]

    def append(self, entry: Entry) -> None:
        signals = entry.signals
        content = int(entry.migrated), entry.digests.astype("<u8").tobytes(), signals.to_bytes()
        listed = self._last_number + 1, min(signals.ids), max(signals.ids), checksum_of(*content)
        self._execute("INSERT INTO entries_v2 VALUES (?, ?, ?, ?, ?, ?, ?)", listed + content)
        self._note(*listed)
        self._execute("UPDATE listing SET checksum = ?", [self._listing_checksum])

    def _note(self, number: int, lowest: bytes, highest: bytes, checksum: int) -> None:
        self._last_number = number
        self._listing_checksum = checksum_of(number, lowest, highest, checksum, start=self._listing_checksum)

    def _read(self, number: int, checksum: int) -> Entry:
        query = "SELECT migrated, digests, signals FROM entries_v2 WHERE number = ?"
        content = self._execute(query, [number]).fetchone()
        if content is None or checksum_of(*content) != checksum:
            raise Damaged("a signal fails its checksum")
        migrated, digests, signals = content
        return Entry(Signals.from_bytes(signals), np.frombuffer(digests, "<u8"), bool(migrated))


def migrate(connection: sqlite3.Connection) -> None:
    """Turns a file of version 1 into one of version 2. It has no checksums, so only its form is checked."""
    if not _is_version_1(connection):
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if not _is_version_1(connection):  # another process was first
            return
        require_sound_pages(connection)
        query = "SELECT plan, bits, workers, payloads, digests FROM saved_v1 ORDER BY number"
        entries = [_entry_of_version_1(*row) for row in connection.execute(query).fetchall()]
        for statement in ("DROP TABLE saved_v1", *SCHEMA):
            connection.execute(statement)
        log = Log(connection)
        for entry in entries:
            log.append(entry)


def _is_version_1(connection: sqlite3.Connection) -> bool:
    query = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = 'saved_v1'"
    return bool(connection.execute(query).fetchall())


def _entry_of_version_1(plan: bytes, bits: int, workers: bytes, payloads: bytes, digests: bytes) -> Entry:
    try:
        ids = split_ids(workers)
        lengths = len(plan), len(payloads), len(digests)
        if ids and lengths == (8, len(ids) * payload_bytes(bits), len(ids) * 8):
            signals = Signals(int.from_bytes(plan), bits, ids, payloads)
            return Entry(signals, np.frombuffer(digests, "<u8"), migrated=True)
    except (TypeError, AttributeError):
        pass  # a column of the wrong type
    raise Damaged("the parts of a signal do not fit together")
