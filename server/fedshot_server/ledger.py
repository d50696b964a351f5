"""Every decision about a study: who is counted, when a plan follows, when it closes and what is kept.

A ledger mirrors the store's log in memory. Each transaction first reads what other replicas, or a commit
whose answer was lost, have added. Memory changes only to match what is known to be stored.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec
import numpy as np

from fedshot import limits
from fedshot.errors import InputError
from fedshot.methods import build_estimator
from fedshot.protocol import schedule
from fedshot.protocol.estimator import Estimator, Wave
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import tally_payloads
from fedshot.protocol.tally import Tally
from fedshot.protocol.wire import Signals, join_ids, split_ids
from fedshot.results.decoding import decode_result
from fedshot.study import Study
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server.quiet import Quiet
from fedshot_server.screening import Outcomes, screen
from fedshot_server.stores.base import FROZEN, OPEN, Entry, Store, StoreError

# The log is read and tallied in pages of at most about this size, so that nothing holds the store for long.
PAGE_SIGNALS = 1 << 16
PAGE_BYTES = 1 << 20
ERASED = -1  # in place of a digest; Python's hash() never returns it


class Ledger:
    """For one thread at a time. Others may read `latest`, `run`, `workers`, `closed` and `frozen`."""

    def __init__(self, store: Store, plan: Plan | None = None) -> None:
        """Resume the stored study, or start `plan`'s in an empty store."""
        self.quiet = Quiet()
        self.estimators: list[Estimator] = []
        self.counts: list[int] = []
        self._store = store
        self._waves: dict[int, int] = {}  # by fingerprint
        self._digests: dict[bytes, int] = {}  # by id
        self._tallies: list[Tally] = []
        self._tallied = 0
        self._stage = OPEN
        self._scrubbed = False
        with store.transaction():
            if not store.exists():
                if plan is None:
                    raise InputError(f"{store.name} holds no study")
                store.create(plan.data)
            store.check_version()
            self.run = store.head().run
            self._read_plans()
        if plan is not None:
            _require_same_study(self.study, plan.study, store.name)

    @property
    def study(self) -> Study:
        return self.latest.study

    @property
    def latest(self) -> Plan:
        return self.estimators[-1].plan

    @property
    def workers(self) -> int:
        return sum(self.counts)

    @property
    def closed(self) -> bool:
        return self._room() <= 0

    @property
    def frozen(self) -> bool:
        return self._stage == FROZEN and self._scrubbed

    def record(self, batches: Sequence[Signals]) -> list[Outcomes]:
        """The outcome of each signal. Those counted are on disk, by one commit, when this returns."""
        fresh: dict[bytes, int] = {}
        added: list[tuple[int, int]] = []
        answers = []
        with self._transaction():
            room = self._room()
            for signals in batches:
                wave = self._waves.get(signals.plan)
                outcomes = screen(None if wave is None else self.estimators[wave], signals)
                answers.append(outcomes)
                sound = (outcomes == pb.COUNTED) | (outcomes == pb.NOT_ADMITTED)
                if wave is None or not sound.any():
                    continue
                start = self.workers + len(fresh)
                outcomes[sound] = self._decide(signals.select(sound), outcomes[sound], fresh, room)
                if new := signals.select(outcomes == pb.COUNTED):
                    self._store.append(Entry(start, wave, join_ids(new.ids), new.payloads), len(new))
                    added.append((wave, len(new)))
        self._digests.update(fresh)
        for wave, count in added:
            self._count(wave, count)
        return answers

    def refresh(self) -> None:
        with self._transaction():
            pass

    def has_work(self) -> bool:
        """Whether `work` has something to do. Cheap."""
        if self.closed:
            return not self.frozen
        return self.workers - self._tallied >= self._page() or self._plan_is_due()

    def work(self) -> None:
        """One step of whatever is due: a page to tally, the next plan, or the end of the study."""
        if self._stage != FROZEN and self.workers - self._tallied >= self._page():
            self._tally_page()
        elif self.closed:
            self.close()
        elif self._plan_is_due():
            self._add_next_plan()

    def waves(self) -> list[Wave] | None:
        """Every plan with the tally of all its signals so far, or None once the result is frozen."""
        self.refresh()
        wanted = self.workers
        while self._stage != FROZEN and self._tallied < wanted:
            self._tally_page()
        if self._stage == FROZEN:
            return None
        return [Wave(*pair) for pair in zip(self.estimators, self._tallies, strict=True)]

    def close(self) -> None:
        """Each step is committed by itself, so that a restart or another replica can finish the rest."""
        with self._transaction():
            self._store.mark_closed()
        if waves := self.waves():
            result = encoded_result(waves)
            with self._transaction():
                if self._stage != FROZEN:
                    self._store.freeze(result, erase=not self.study.keep_signals)
            self.refresh()
        self._store.scrub()
        self._scrubbed = True

    def frozen_result(self) -> bytes | None:
        with self._store.transaction():
            return self._store.result()

    def _room(self) -> int:
        """How many more workers may be counted."""
        deadline = self.study.deadline
        if self._stage != OPEN or (deadline is not None and datetime.now(UTC) >= deadline):
            return 0
        return (self.study.close_after or limits.MAX_WORKERS) - self.workers

    def _decide(self, signals: Signals, screened: Outcomes, fresh: dict[bytes, int], room: int) -> list[int]:
        """The outcomes of well-formed signals. Those counted are added to `fresh`."""
        outcomes: list[int] = screened.tolist()
        stored = self._digests.get
        for position, (worker, digest) in enumerate(zip(signals.ids, _digests(signals), strict=True)):
            known = stored(worker, fresh.get(worker))
            if known is not None:
                outcomes[position] = pb.ALREADY_COUNTED if known in (digest, ERASED) else pb.CONFLICT
            elif len(fresh) >= room:
                outcomes[position] = pb.CLOSED
            elif outcomes[position] == pb.COUNTED:
                fresh[worker] = digest
        return outcomes

    def _plan_is_due(self) -> bool:
        quiet = self.quiet.seconds(self.latest.admit)
        return schedule.is_due(self.estimators[-1], self.counts, quiet)

    def _add_next_plan(self) -> None:
        current = self.estimators[-1]
        waves = self.waves()
        if waves is None or waves[-1].estimator is not current:
            return
        plan = schedule.next_estimator(waves).plan
        with self._transaction():
            if self.estimators[-1] is current and not self.closed:  # else another replica was first
                self._store.add_plan(len(waves), plan.data)
        self.refresh()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """A transaction that starts with memory up to date."""
        try:
            caught_up = False
            while not caught_up:
                with self._store.transaction():
                    if caught_up := self._catch_up():
                        yield
        except StoreError:
            self.quiet.restart_timer()
            raise

    def _catch_up(self) -> bool:
        """Read at most a page of what is new in the store. Says whether that was all."""
        head = self._store.head()
        if head.run != self.run or head.workers < self.workers or head.plans < len(self.estimators):
            raise StoreError(f"{self._store.name} was replaced or has lost data; restart the aggregator")
        if head.plans > len(self.estimators):
            self._read_plans()
        if head.workers > self.workers:
            for wave, signals in self._read_page(self.workers):
                digests = _digests(signals) if signals.payloads else [ERASED] * len(signals)
                self._digests.update(zip(signals.ids, digests, strict=True))
                self._count(wave, len(signals))
        if head.workers > self.workers:
            return False
        if head.stage == FROZEN and self._stage != FROZEN:
            self._tallies = []
            if not self.study.keep_signals:
                for worker in self._digests:
                    self._digests[worker] = ERASED
        self._stage = head.stage
        return True

    def _read_plans(self) -> None:
        for data in self._store.plans(len(self.estimators)):
            estimator = build_estimator(Plan.from_bytes(data))
            self._waves[estimator.plan.fingerprint] = len(self.estimators)
            self.counts.append(0)
            self._tallies.append(Tally.empty())
            self.estimators.append(estimator)
            self.quiet.new_plan()

    def _count(self, wave: int, signals: int) -> None:
        self.counts[wave] += signals
        self.quiet.restart_timer()

    def _page(self) -> int:
        return max(1, min(PAGE_SIGNALS, PAGE_BYTES // self.estimators[-1].layout.bytes))

    def _read_page(self, start: int) -> list[tuple[int, Signals]]:
        """The signals from this place in the log on, by wave. Erased ones have no payloads."""
        by_wave: dict[int, list[Entry]] = {}
        for entry in self._store.entries(start, start + self._page()):
            by_wave.setdefault(entry.wave, []).append(entry)
        if not by_wave:
            raise StoreError(f"{self._store.name} is damaged: signals are missing from it")
        page = []
        for wave, entries in by_wave.items():
            estimator = self.estimators[wave]
            ids = split_ids(b"".join([entry.workers for entry in entries]))
            payloads = b"".join([entry.payloads or b"" for entry in entries])
            page.append((wave, Signals(estimator.plan.fingerprint, estimator.layout.bits, ids, payloads)))
        return page

    def _tally_page(self) -> None:
        with self._transaction():
            page = [] if self._stage == FROZEN else self._read_page(self._tallied)
        tallies = list(self._tallies)
        for wave, signals in page:
            tallies[wave] += tally_payloads(self.estimators[wave], signals.table, worker_keys(signals.ids))
        self._tallies = tallies
        self._tallied += sum(len(signals) for _, signals in page)


def encoded_result(waves: Sequence[Wave]) -> bytes:
    return msgspec.json.encode(decode_result(waves))


def _digests(signals: Signals) -> list[int]:
    """64 bits of each signal, to tell a repeat from a change. They are keyed by process and never stored."""
    plans = np.broadcast_to(np.frombuffer(signals.plan.to_bytes(8), np.uint8), (len(signals), 8))
    whole = np.ascontiguousarray(np.hstack([plans, signals.table]))
    return list(map(hash, whole.view(f"V{whole.shape[1]}").ravel().tolist()))


def _require_same_study(stored: Study, given: Study, name: str) -> None:
    if changed := [key for key in Study.__struct_fields__ if getattr(stored, key) != getattr(given, key)]:
        raise InputError(
            f"{name} holds a different study (it differs in {', '.join(changed)}); "
            "give this one a state of its own with --state"
        )
