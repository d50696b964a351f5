"""The tables of state version 2. Every row has a checksum, and the head says which rows there must be."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from fedshot.methods import build_estimator
from fedshot.protocol.estimator import Estimator
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import Signals, join_ids, split_ids
from fedshot_server.state.head import Head
from fedshot_server.stores.base import Damaged, Store

VERSION = 2
SCHEMA = (
    "CREATE TABLE fedshot_study (version INTEGER NOT NULL, head BYTEA NOT NULL, checksum BIGINT NOT NULL)",
    "CREATE TABLE fedshot_plans (wave INTEGER PRIMARY KEY, plan BYTEA NOT NULL, checksum BIGINT NOT NULL)",
    # A row holds many signals: a row for each is ten times slower.
    """CREATE TABLE fedshot_signals (
        start INTEGER PRIMARY KEY, -- the places in the log that this row was given
        stop INTEGER NOT NULL,
        wave INTEGER NOT NULL,
        workers BYTEA NOT NULL,    -- ids, each followed by a zero byte
        checksum BIGINT NOT NULL,  -- of the columns above
        payloads_checksum BIGINT NOT NULL,
        payloads BYTEA NOT NULL
    )""",
    "CREATE TABLE fedshot_records (name TEXT PRIMARY KEY, content BYTEA NOT NULL, checksum BIGINT NOT NULL)",
)
RESULT, WITHDRAWALS = "result", "withdrawals"  # the names of the records

# The log is read and tallied in pages of at most about this size, so that nothing holds the store for long.
PAGE_SIGNALS = 1 << 16
PAGE_BYTES = 1 << 20


class Entry(NamedTuple):
    """A row of the log."""

    start: int
    stop: int
    wave: int
    workers: bytes
    payloads: bytes  # empty once erased


class Page(NamedTuple):
    entries: list[Entry]
    stop: int  # where the next page starts

    def by_wave(self, estimators: Sequence[Estimator]) -> Iterator[tuple[int, Signals]]:
        for wave in {entry.wave for entry in self.entries if entry.workers}:
            yield wave, signals_in([entry for entry in self.entries if entry.wave == wave], estimators[wave])


class Tables:
    """All of this is called inside a transaction of the store. What it returns has passed its checks."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def create(self, head: Head, plans: Sequence[bytes]) -> None:
        for statement in SCHEMA:
            self.store.run(statement)
        self.store.run("INSERT INTO fedshot_study VALUES (?, ?, 0)", VERSION, b"")
        self.save_head(head)
        for wave, plan in enumerate(plans):
            self.add_plan(wave, plan)
        self.save_record(WITHDRAWALS, b"[]")

    def head(self) -> Head:
        rows = self.store.run("SELECT head, checksum FROM fedshot_study")
        return msgspec.json.decode(self._only_content(rows, "head"), type=Head)

    def save_head(self, head: Head) -> None:
        content = msgspec.json.encode(head)
        self.store.run("UPDATE fedshot_study SET head = ?, checksum = ?", content, _checksum(content, "head"))

    def plan(self, wave: int) -> bytes:
        rows = self.store.run("SELECT plan, checksum FROM fedshot_plans WHERE wave = ?", wave)
        return self._only_content(rows, f"plan {wave}")

    def estimators(self, head: Head, first: int = 0) -> list[Estimator]:
        return [build_estimator(Plan.from_bytes(self.plan(wave))) for wave in range(first, len(head.counts))]

    def add_plan(self, wave: int, plan: bytes) -> None:
        self.store.run(
            "INSERT INTO fedshot_plans VALUES (?, ?, ?)", wave, plan, _checksum(plan, f"plan {wave}")
        )

    def record(self, name: str) -> bytes:
        rows = self.store.run("SELECT content, checksum FROM fedshot_records WHERE name = ?", name)
        return self._only_content(rows, name)

    def save_record(self, name: str, content: bytes) -> None:
        self.store.run("DELETE FROM fedshot_records WHERE name = ?", name)
        self.store.run(
            "INSERT INTO fedshot_records VALUES (?, ?, ?)", name, content, _checksum(content, name)
        )

    def page(self, start: int, head: Head, estimators: Sequence[Estimator]) -> Page:
        """The log from this place on, which is before its end."""
        entries, stop = self._entries(start, start + page_size(estimators[-1])), start
        for entry in entries:
            if entry.start != stop or not 0 <= entry.wave < len(estimators):
                raise self.damaged("signals are missing from it")
            width = 0 if head.erased else estimators[entry.wave].layout.bytes
            if len(entry.payloads) != width * entry.workers.count(0):
                raise self.damaged("some of its signals have the wrong length")
            stop = entry.stop
        if not start < stop <= head.logged:
            raise self.damaged("signals are missing from it")
        return Page(entries, stop)

    def pages(self, head: Head, estimators: Sequence[Estimator]) -> Iterator[Page]:
        """The whole log."""
        start = workers = 0
        while start < head.logged:
            yield (page := self.page(start, head, estimators))
            start = page.stop
            workers += sum(entry.workers.count(0) for entry in page.entries)
        self.require_count(head, workers)

    def require_count(self, head: Head, workers: int) -> None:
        if workers != head.workers:
            raise self.damaged(f"it has counted {head.workers:,} workers, and holds {workers:,}")

    def append(self, start: int, stop: int, wave: int, signals: Signals) -> None:
        workers, payloads = join_ids(signals.ids), signals.payloads
        self.store.run(
            "INSERT INTO fedshot_signals VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(start, stop, wave, workers, _checksum(workers, f"{start} {stop} {wave}")),
            *(zlib.crc32(payloads), payloads),
        )

    def replace(self, entry: Entry, signals: Signals) -> None:
        self.store.run("DELETE FROM fedshot_signals WHERE start = ?", entry.start)
        self.append(entry.start, entry.stop, entry.wave, signals)

    def erase_payloads(self) -> None:
        """With their checksums and the digests of withdrawn ones, which may give a short one away."""
        self.store.run("UPDATE fedshot_signals SET payloads = ?, payloads_checksum = ?", b"", zlib.crc32(b""))
        self.save_record(WITHDRAWALS, b"[]")

    def rewrite(self) -> None:
        """Both databases leave a changed row's old bytes in their pages, until the whole table is emptied."""
        tables = ["fedshot_signals", "fedshot_records"]
        self.store.reserve(tables)
        for table in tables:
            self.store.run(f"CREATE TABLE fedshot_copy AS SELECT * FROM {table}")
            self.store.empty(table)
            self.store.run(f"INSERT INTO {table} SELECT * FROM fedshot_copy")
            self.store.run("DROP TABLE fedshot_copy")

    def damaged(self, problem: str) -> Damaged:
        return Damaged(self.store.name, problem)

    def _entries(self, first: int, limit: int) -> list[Entry]:
        """Those that start in this range, in order."""
        entries = []
        for start, stop, wave, workers, checksum, payloads_checksum, payloads in self.store.run(
            """SELECT start, stop, wave, workers, checksum, payloads_checksum, payloads FROM fedshot_signals
            WHERE start >= ? AND start < ? ORDER BY start""",
            first,
            limit,
        ):
            ids_are_whole = _matches(workers, f"{start} {stop} {wave}", checksum)
            if not (ids_are_whole and _matches(payloads, "", payloads_checksum)):
                raise self.damaged("some of its signals fail their checksum")
            entries.append(Entry(start, stop, wave, workers, payloads))
        return entries

    def _only_content(self, rows: list[Any], name: str) -> bytes:
        if len(rows) != 1:
            raise self.damaged(f"its {name} cannot be found")
        [(content, checksum)] = rows
        if not _matches(content, name, checksum):
            raise self.damaged(f"the checksum of its {name} is wrong")
        return bytes(content)


def page_size(estimator: Estimator) -> int:
    return max(1, min(PAGE_SIGNALS, PAGE_BYTES // estimator.layout.bytes))


def signals_in(entries: Sequence[Entry], estimator: Estimator) -> Signals:
    ids = split_ids(b"".join([entry.workers for entry in entries]))
    payloads = b"".join([entry.payloads for entry in entries])
    return Signals(estimator.plan.fingerprint, estimator.layout.bits, ids, payloads)


def _checksum(content: bytes, place: str) -> int:
    """It covers the place too, so that one row cannot pass for another."""
    return zlib.crc32(content, zlib.crc32(place.encode()))


def _matches(content: object, place: str, checksum: object) -> bool:
    """Damage to a SQLite file can also change a value's type."""
    return isinstance(content, bytes) and _checksum(content, place) == checksum
