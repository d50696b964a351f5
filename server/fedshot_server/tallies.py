"""From the stored log to a result."""

import threading
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from fedshot.protocol.estimator import Estimator, Wave
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import tally_payloads
from fedshot.protocol.tally import Tally
from fedshot.results.decoding import decode_result
from fedshot.results.result import Result
from fedshot_server.state.head import Head, Stage
from fedshot_server.state.opening import open_to_read
from fedshot_server.state.tables import RESULT, Page
from fedshot_server.stores import open_store


@dataclass(frozen=True)
class Tallies:
    """The sums of the log up to some place."""

    stop: int = 0
    by_wave: dict[int, Tally] = field(default_factory=dict)

    def with_page(self, page: Page, estimators: Sequence[Estimator]) -> "Tallies":
        by_wave = dict(self.by_wave)
        for wave, signals in page.by_wave(estimators):
            tally = tally_payloads(estimators[wave], signals.table, worker_keys(signals.ids))
            by_wave[wave] = by_wave.get(wave, Tally.empty()) + tally
        return Tallies(page.stop, by_wave)

    def waves(self, estimators: Sequence[Estimator]) -> list[Wave]:
        return [Wave(each, self.by_wave.get(wave, Tally.empty())) for wave, each in enumerate(estimators)]


class Extent(NamedTuple):
    """Which signals and plans a result rests on."""

    revision: int
    logged: int
    plans: int

    @classmethod
    def of(cls, head: Head) -> "Extent":
        return cls(head.revision, head.logged, len(head.counts))


class Snapshot(NamedTuple):
    extent: Extent
    waves: list[Wave]  # every plan, with its tally


class Decoder:
    """For any thread. A decode can take gigabytes, so there is one at a time, and none is done twice."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: tuple[Extent, Result] | None = None

    def result(self, snapshot: Snapshot) -> Result:
        with self._lock:
            if self._latest is None or self._latest[0] != snapshot.extent:
                self._latest = snapshot.extent, decode_result(snapshot.waves)
            return self._latest[1]


def read_result(state: str | Path) -> Result:
    """The result in a state, whether or not an aggregator is running on it. All of the state is checked."""
    with closing(open_store(state, serving=False)) as store, store.transaction():
        tables = open_to_read(store)
        head, tallies = tables.head(), Tallies()
        estimators = tables.estimators(head)
        for page in tables.pages(head, estimators):
            if head.stage is not Stage.FROZEN:
                tallies = tallies.with_page(page, estimators)
        if head.stage is Stage.FROZEN:
            try:
                return msgspec.json.decode(tables.record(RESULT), type=Result)
            except ValueError:  # state 1 has no checksum that would have failed
                raise tables.damaged("its result cannot be read") from None
    return decode_result(tallies.waves(estimators))


def read_plan(state: str | Path) -> Plan:
    """The latest one in a state."""
    with closing(open_store(state, serving=False)) as store, store.transaction():
        tables = open_to_read(store)
        return tables.estimators(tables.head())[-1].plan
