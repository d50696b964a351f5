"""All that an aggregator does to its study: what callers ask for, and what falls due between their calls."""

import time
from collections.abc import Callable, Sequence

from fedshot.protocol import schedule
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import Signals
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server import counting, ending
from fedshot_server.mirror import Mirror
from fedshot_server.screening import Outcomes
from fedshot_server.state.head import Head, Stage
from fedshot_server.state.opening import open_to_serve
from fedshot_server.state.tables import RESULT
from fedshot_server.stores.base import Busy, Store
from fedshot_server.tallies import Decoder

SCRUB_RETRY_SECONDS = 2.0


class Ledger:
    """For one thread at a time. Others may read its properties, and use its `decoder`."""

    def __init__(self, store: Store, plan: Plan, force: bool = False) -> None:
        """Resume the stored study, or start `plan`'s in an empty store. `force` allows a past deadline."""
        self.mirror = Mirror(open_to_serve(store, plan, force))
        if self.head.stage is Stage.FROZEN:
            self.frozen_result()  # the rest has been read and checked
        self.quiet = self.mirror.quiet
        self.decoder = Decoder()
        self._obstacle: str | None = None
        self._next_scrub = time.monotonic()

    @property
    def head(self) -> Head:
        return self.mirror.head

    @property
    def latest(self) -> Plan:
        return self.mirror.estimators[-1].plan

    @property
    def finished(self) -> bool:
        """Whether the study is closed, and all that follows from that is done."""
        head = self.head
        return head.closed and not (
            ending.must_conclude(head) or ending.must_erase(head) or ending.must_scrub(head)
        )

    @property
    def scrub_obstacle(self) -> str | None:
        """Why the database's files still hold something that was erased."""
        return self._obstacle if ending.must_scrub(self.head) else None

    def record(self, batches: Sequence[Signals]) -> list[Outcomes]:
        return counting.record(self.mirror, batches)

    def withdraw(self, worker: bytes, request: int = 0, allow_same: bool = False) -> None:
        counting.withdraw(self.mirror, worker, request, allow_same)
        self._scrub()

    def close(self, force: bool) -> None:
        ending.close(self.mirror, self.decoder, force)
        ending.erase(self.mirror)
        self._scrub()

    def status(self) -> pb.GetStatusResponse:
        head, plan = self.mirror.refresh(), self.latest
        return pb.GetStatusResponse(
            workers=head.workers,
            closed=head.closed,
            held=head.stage is Stage.HELD,
            expected_workers=plan.study.workers or 0,
            waves=head.counts,
            method=plan.method,
            bits=plan.bits,
            missing=[site for site in plan.study.sites or () if site.encode() not in self.mirror.digests],
        )

    def frozen_result(self) -> bytes:
        with self.mirror.transaction():
            return self.mirror.tables.record(RESULT)

    def has_work(self) -> bool:
        """Whether `work` has something to do. Cheap."""
        return self._due() is not None

    def work(self) -> bool:
        """One step of whatever is due. Says whether anything was."""
        self.mirror.refresh()
        if step := self._due():
            step()
            self.mirror.refresh()
        return step is not None

    def _due(self) -> Callable[[], None] | None:
        mirror, head = self.mirror, self.head
        if ending.must_erase(head):
            return lambda: ending.erase(mirror)
        if ending.must_scrub(head) and time.monotonic() >= self._next_scrub:
            return self._scrub
        if mirror.has_page_to_tally:
            return mirror.tally_page
        if ending.must_conclude(head):
            return lambda: ending.conclude(mirror, self.decoder)
        if not head.closed and self._plan_is_due():
            return self._add_next_plan
        return None

    def _scrub(self) -> None:
        """Nothing else waits for a backup to end: the rows are gone already, and only their traces remain."""
        try:
            if ending.must_scrub(self.mirror.refresh()):
                ending.scrub(self.mirror)
                self.mirror.refresh()
            self._obstacle = None
        except Busy as obstacle:
            self._obstacle, self._next_scrub = str(obstacle), time.monotonic() + SCRUB_RETRY_SECONDS

    def _plan_is_due(self) -> bool:
        # The schedule measures quiet against the plan's patience, which is the one that was first served.
        share_of_patience = self.quiet.seconds(self.latest.admit) / self.head.terms.patience
        quiet = share_of_patience * self.latest.study.patience
        return schedule.is_due(self.mirror.estimators[-1], self.head.counts, quiet)

    def _add_next_plan(self) -> None:
        wave, snapshot = len(self.head.counts), self.mirror.snapshot()
        if snapshot is None or len(snapshot.waves) != wave:
            return
        plan = schedule.next_estimator(snapshot.waves).plan
        with self.mirror.transaction() as head:
            if len(head.counts) == wave and not head.closed:  # else another replica was first
                self.mirror.tables.add_plan(wave, plan.data)
                self.mirror.tables.save_head(head.changed(counts=(*head.counts, 0)))
