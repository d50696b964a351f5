"""One aggregator's copy of the state, in memory.

Each transaction first reads what other replicas, or a commit whose answer was lost, have changed. Memory
changes only to match what is known to be stored.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fedshot.protocol.estimator import Estimator
from fedshot.protocol.wire import Signals
from fedshot_server.quiet import Quiet
from fedshot_server.state.head import Head, Stage
from fedshot_server.state.tables import Tables, page_size
from fedshot_server.state.withdrawals import read_withdrawals
from fedshot_server.stores.base import Damaged, StoreError
from fedshot_server.tallies import Extent, Snapshot, Tallies

ERASED = -1  # in place of a digest; Python's hash() never returns it


class Mirror:
    """For one thread at a time. Others may read `head`, `estimators` and `waiting_since`."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.quiet = Quiet()
        self.estimators: list[Estimator] = []
        self.wave_of: dict[int, int] = {}  # by fingerprint
        self.digests: dict[bytes, int] = {}  # of the signals that count, by id
        self.withdrawn: dict[bytes, set[bytes | None]] = {}  # the stored digests of those that did, by id
        self.waiting_since: float | None = None  # for the store to answer
        self._revision: int | None = None  # of the log that the rest was read from
        self._read = 0  # the place in the log up to which `digests` has its signals
        self._tallies = Tallies()
        with tables.store.transaction():
            self.head = tables.head()
        self.refresh()

    @contextmanager
    def transaction(self) -> Iterator[Head]:
        """One that starts with memory up to date."""
        try:
            caught_up = False
            while not caught_up:
                self.waiting_since = time.monotonic()
                with self.tables.store.transaction():
                    if caught_up := self._catch_up():
                        yield self.head
        except Damaged:
            self._revision = None  # so that every transaction meets the damage, and acknowledges nothing
            raise
        except StoreError:
            self.quiet.restart_timer()
            raise
        finally:
            self.waiting_since = None

    def refresh(self) -> Head:
        with self.transaction() as head:
            return head

    def add_committed(self, head: Head, digests: dict[bytes, int]) -> None:
        """This aggregator's own new signals, which it need not read back."""
        self.digests.update(digests)
        self.head, self._read = head, head.logged
        self.quiet.restart_timer()

    @property
    def has_page_to_tally(self) -> bool:
        untallied = self.head.logged - self._tallies.stop
        return self.head.stage is not Stage.FROZEN and untallied >= page_size(self.estimators[-1])

    def tally_page(self) -> None:
        with self.transaction() as head:
            if head.stage is Stage.FROZEN or self._tallies.stop == head.logged:
                return
            page = self.tables.page(self._tallies.stop, head, self.estimators)
        self._tallies = self._tallies.with_page(page, self.estimators)

    def snapshot(self) -> Snapshot | None:
        """With all signals so far, or None once the result is frozen."""
        wanted = self.refresh().logged
        while self.head.stage is not Stage.FROZEN and self._tallies.stop < wanted:
            self.tally_page()
        if self.head.stage is Stage.FROZEN:
            return None
        extent = Extent(self.head.revision, self._tallies.stop, len(self.estimators))
        return Snapshot(extent, self._tallies.waves(self.estimators))

    def _catch_up(self) -> bool:
        """Read at most a page of what is new in the store. Says whether that was all."""
        tables, head = self.tables, self.tables.head()
        if head.run != self.head.run or head.changes < self.head.changes:
            raise StoreError(f"{tables.store.name} was replaced or has lost data; restart the aggregator")
        for estimator in tables.estimators(head, len(self.estimators)):
            self.wave_of[estimator.plan.fingerprint] = len(self.estimators)
            self.estimators.append(estimator)
            self.quiet.new_plan()
        if head.logged > self.head.logged:
            self.quiet.restart_timer()
        self.head = head
        if head.revision != self._revision:
            self._start_again()
        if head.stage is Stage.FROZEN:
            self._tallies = Tallies()
        if self._read < head.logged:
            page = tables.page(self._read, head, self.estimators)
            for _, signals in page.by_wave(self.estimators):
                found = [ERASED] * len(signals) if head.erased else digests_of(signals)
                self.digests.update(zip(signals.ids, found, strict=True))
            self._read = page.stop
        if self._read < head.logged:
            return False
        tables.require_count(head, len(self.digests))
        return True

    def _start_again(self) -> None:
        self.digests, self.withdrawn, self._read, self._tallies = {}, {}, 0, Tallies()
        for withdrawal in read_withdrawals(self.tables):
            self.withdrawn.setdefault(withdrawal.worker, set()).add(withdrawal.digest)
        self._revision = self.head.revision


def digests_of(signals: Signals) -> list[int]:
    """64 bits of each signal, to tell a repeat from a change. They are keyed by process and never stored."""
    plans = np.broadcast_to(np.frombuffer(signals.plan.to_bytes(8), np.uint8), (len(signals), 8))
    whole = np.ascontiguousarray(np.hstack([plans, signals.table]))
    return list(map(hash, whole.view(f"V{whole.shape[1]}").ravel().tolist()))
