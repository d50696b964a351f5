"""State version 1, which had no checksums: reading it as it is, and moving it to the present version."""

from typing import Any

from fedshot.protocol.plan import Plan
from fedshot_server.state.head import Head, Stage, Terms
from fedshot_server.state.tables import RESULT, Entry, Tables
from fedshot_server.stores.base import Store

NAMES = ("study", "plans", "signals", "counted", "result")  # "counted" has the ids of erased signals
STAGES = {0: Stage.OPEN, 1: Stage.CLOSING, 2: Stage.FROZEN}


class Version1(Tables):
    """Only for reading."""

    def __init__(self, store: Store, prefix: str = "fedshot") -> None:
        super().__init__(store)
        self._prefix = prefix
        self._log = f"""(
            SELECT start, wave, workers, payloads FROM {prefix}_signals
            UNION ALL SELECT start, wave, workers, NULL FROM {prefix}_counted
        ) AS log"""

    def head(self) -> Head:
        run, workers, plans, stage = self._only_row("run, workers, plans, stage", "study")
        counts = dict.fromkeys(range(plans), 0)
        for wave, ids in self.store.run(f"SELECT wave, workers FROM {self._log}"):
            counts[wave] = counts.get(wave, 0) + self._blob(ids).count(0)
        if len(counts) != plans or sum(counts.values()) != workers or stage not in STAGES:
            raise self.damaged("its head does not match its signals")
        terms = Terms.of(Plan.from_bytes(self.plan(0)).study)
        return Head(
            run=run,
            terms=terms,
            counts=tuple(counts.values()),
            logged=workers,
            stage=STAGES[stage],
            erased=STAGES[stage] is Stage.FROZEN and not terms.keep_signals,
        )

    def plan(self, wave: int) -> bytes:
        return self._blob(self._only_row("plan", f"plans WHERE wave = {wave}")[0])

    def record(self, name: str) -> bytes:
        return self._blob(self._only_row(name, name)[0])

    def _entries(self, first: int, limit: int) -> list[Entry]:
        rows = self.store.run(
            f"SELECT * FROM {self._log} WHERE start >= ? AND start < ? ORDER BY start", first, limit
        )
        return [
            Entry(start, start + workers.count(0), wave, workers, self._blob(payloads or b""))
            for start, wave, workers, payloads in rows
        ]

    def _blob(self, value: object) -> bytes:
        if not isinstance(value, bytes):
            raise self.damaged("parts of it cannot be read")
        return value

    def _only_row(self, columns: str, table: str) -> Any:
        rows = self.store.run(f"SELECT {columns} FROM {self._prefix}_{table}")
        if len(rows) != 1:
            raise self.damaged("parts of it are missing")
        return rows[0]


def migrate(store: Store) -> None:
    """Inside one transaction. The totals that version 1 kept for each plan of a closed study are dropped."""
    # Renaming waits for an older aggregator's transaction to end, and makes its next one fail.
    for name in NAMES:
        store.run(f"ALTER TABLE fedshot_{name} RENAME TO fedshot_old_{name}")
    old, new = Version1(store, "fedshot_old"), Tables(store)
    head = old.head()
    estimators = old.estimators(head)
    # A new revision is scrubbed, which removes the old tables from the database's log too.
    new.create(head.changed(revision=1), [estimator.plan.data for estimator in estimators])
    logged = 0
    for page in old.pages(head, estimators):
        for wave, signals in page.by_wave(estimators):
            new.append(logged, logged + len(signals), wave, signals)
            logged += len(signals)
    if head.stage is Stage.FROZEN:
        new.save_record(RESULT, old.record(RESULT))
    for name in NAMES:
        store.run(f"DROP TABLE fedshot_old_{name}")
