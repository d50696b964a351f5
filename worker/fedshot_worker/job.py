"""The work of one process: encode, save and send the signals of some workers, plan by plan."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np

from fedshot.arrays import Bools, Floats, Ids, Ints, Words
from fedshot.errors import FedshotError, InputError
from fedshot.methods import build_estimator
from fedshot.models.rows import Rows
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.schedule import most_answers
from fedshot.protocol.steps import encode_rows
from fedshot.protocol.wire import Signals
from fedshot.system.progress import Advance
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker.batches import most_signals
from fedshot_worker.changes import NAMED_IDS, IfChanged, RowNumberTaken, rows_changed
from fedshot_worker.client import Client
from fedshot_worker.consent import ANYTHING, Consent
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.outbox import Outbox, digests_of_terms, outbox_path
from fedshot_worker.receipt import Receipt
from fedshot_worker.single import within_budget

PlanFor = Callable[[bytes], tuple[Plan, int]]

# Row numbers may be another table's too. So one signal goes first, by itself, and each later step is at most
# this many times all before it. Less would cost a fleet more calls; more would find a collision later.
ROW_NUMBER_GROWTH = 64


@dataclass(frozen=True)
class Ready:
    """Signals that are on disk, and may leave."""

    signals: Signals
    stale: Bools  # which are of rows that have changed since
    made: Ints  # how many signals each of the workers has, this one included


@dataclass(frozen=True)
class Job:
    plan_data: bytes  # of the plan to which the owner consented; as bytes, since its fingerprint is of those
    run: int
    rows: Rows
    ids: Ids
    outbox: str | Path | None
    digests: Words | None = None  # of the rows as they were read, if they come from a table
    numbered: bool = False  # whether the ids are row numbers
    if_changed: IfChanged = "refuse"
    consent: Consent = ANYTHING

    def select(self, workers: Ints) -> "Job":
        digests = None if self.digests is None else self.digests[workers]
        return replace(self, rows=self._rows_of(workers), ids=self.ids[workers], digests=digests)

    def check(self) -> None:
        """Raises now if the saved signals would stop any part of the job."""
        with self._open_outbox() as outbox:
            self._require_permission(outbox)

    def send(self, endpoint: Endpoint, relay: bool, advance: Advance) -> Receipt:
        receipt = Receipt()
        first_counted: list[bytes] = []
        with Client(endpoint) as client, self._open_outbox() as outbox:
            self._require_permission(outbox)
            self._require_clear_answers(outbox, client)
            for ready in self._signals(outbox, client.plan):
                if relay:
                    outcomes, size = client.submit_in_batches(ready.signals, advance)
                else:
                    outcomes, size = client.submit_each(
                        within_budget(ready.signals, self._plan.bits), advance
                    )
                if pb.UNKNOWN_PLAN in outcomes:
                    raise FedshotError(
                        "UNKNOWN_PLAN: the signal answers a plan that the aggregator does not have, and "
                        "a worker makes one signal for a study; serve that plan, or give the study a new seed"
                    )
                receipt.add(ready.signals, outcomes, size)
                receipt.stale += int(ready.stale.sum())
                receipt.replaced += int((ready.made > 1).sum())
                if len(first_counted) < NAMED_IDS:
                    first_counted += compress(ready.signals.ids, (each == pb.COUNTED for each in outcomes))
                if self.numbered and self.if_changed == "refuse" and pb.CONFLICT in outcomes:
                    worker = ready.signals.ids[outcomes.index(pb.CONFLICT)]
                    raise RowNumberTaken(worker, receipt.counted, first_counted)
        return receipt

    def only_signal(self) -> Ready:
        """That of a single worker, under a plan that admits everyone."""
        with self._open_outbox() as outbox:
            [ready] = self._signals(outbox, None)
        return ready

    @cached_property
    def _plan(self) -> Plan:
        return Plan.from_bytes(self.plan_data)

    def _open_outbox(self) -> AbstractContextManager[Outbox]:
        digests = digests_of_terms(self.rows) if self.digests is None else self.digests
        return Outbox.open(outbox_path(self.outbox, self._plan, self.run), self.ids, self.rows, digests)

    def _sendable(self, outbox: Outbox) -> Bools:
        """The workers that need no new signal."""
        return outbox.made > 0 if self.if_changed == "keep" else outbox.up_to_date.copy()

    def _require_permission(self, outbox: Outbox) -> None:
        changed, study = np.flatnonzero(outbox.changed), self._plan.study
        if len(changed) and self.if_changed == "refuse":
            raise rows_changed(bytes(self.ids[changed[0]]), len(changed), self.numbered, study.epsilon)
        if len(changed) and self.if_changed == "replace":
            self.consent.check_total(study, signals=int(outbox.made[changed].max()) + 1)

    def _require_clear_answers(self, outbox: Outbox, client: Client) -> None:
        """A closed study answers ALREADY_COUNTED to any signal under a counted id, whatever its rows."""
        unmade = ~self._sendable(outbox)
        if self.numbered and unmade.any():
            doubt = "its row numbers were counted for this table or for another"
        elif (outbox.made + unmade > 1).any():
            doubt = "it counted a signal or its replacement"
        else:
            return
        if client.is_closed():
            raise FedshotError(
                f"CLOSED: the study is closed, so nothing was sent; it cannot say whether {doubt}"
            )

    def _signals(self, outbox: Outbox, plan_for: PlanFor | None) -> Iterator[Ready]:
        """Each worker's signal, once it is on disk. `plan_for` waits for a plan that admits a worker."""
        plan = self._plan
        keys = worker_keys(self.ids)
        turns = plan.noise(keys).turns()
        used = len(keys) == 1  # a lone worker cannot pace itself, so it asks the aggregator to
        done = np.zeros(len(keys), bool)
        while True:
            self._require_permission(outbox)  # again, since another process may have saved signals
            for positions, signals in outbox.saved(self._sendable(outbox) & ~done):
                done[positions] = True
                yield Ready(signals, ~outbox.up_to_date[positions], outbox.made[positions])
            waiting = np.flatnonzero(~done)
            if not len(waiting):
                return
            admitted, sent = waiting[turns[waiting] < plan.admit], len(keys) - len(waiting)
            if plan.has_waves:
                if used or not len(admitted):
                    assert plan_for is not None
                    plan, admitted = self._next_plan(plan, plan_for, waiting, turns)
                lowest, admitted, used = admitted[:1], _paced(admitted, turns, sent), True
                if self.numbered and not sent:  # another table is likeliest to have the lowest row number
                    admitted = np.union1d(lowest, admitted)
            for positions, signals in self._encode(plan, admitted, keys, sent):
                if not outbox.save(signals, positions):
                    break
                done[positions] = True
                yield Ready(signals, np.zeros(len(positions), bool), outbox.made[positions])

    def _next_plan(self, plan: Plan, plan_for: PlanFor, waiting: Ints, turns: Floats) -> tuple[Plan, Ints]:
        """A later plan, or the latest if all were admitted already, and the workers that answer it."""
        left_out = waiting[turns[waiting] >= plan.admit]
        asker = left_out[turns[left_out].argmin()] if len(left_out) else waiting[0]
        later, run = plan_for(bytes(self.ids[asker]))
        if run != self.run or _terms(later) != _terms(plan):
            raise FedshotError("the aggregator now serves another study, or has lost its state")
        # Only a closed study gives a worker a plan that does not admit it. Submit says who was counted.
        closed = turns[asker] >= later.admit
        return later, waiting if closed else waiting[turns[waiting] < later.admit]

    def _encode(self, plan: Plan, workers: Ints, keys: Words, sent: int) -> Iterator[tuple[Ints, Signals]]:
        with plan_arithmetic():
            estimator = build_estimator(plan)  # checks the signal's length against the budget
        while len(workers):
            size = most_signals(estimator.layout.bytes)
            if self.numbered:
                size = min(size, max(1, ROW_NUMBER_GROWTH * sent))
            part, workers = workers[:size], workers[size:]
            with plan_arithmetic():
                payloads = encode_rows(estimator, self._rows_of(part), keys[part]).tobytes()
            yield part, Signals(plan.fingerprint, estimator.layout.bits, self.ids[part].tolist(), payloads)
            sent += len(part)

    def _rows_of(self, workers: Ints) -> Rows:
        return self.rows if len(workers) == len(self.ids) else self.rows.select(workers)


@contextmanager
def plan_arithmetic() -> Iterator[None]:
    """A plan comes from the network, and numbers that are each in range can still overflow together."""
    try:
        yield
    except (ArithmeticError, np.linalg.LinAlgError) as error:
        raise InputError(f"no signal can be computed from this plan's numbers: {error}") from None


def _paced(ready: Ints, turns: Floats, sent: int) -> Ints:
    """As many as should answer one plan, first turns first, in the table's order."""
    most = most_answers(len(turns), sent)
    return ready if len(ready) <= most else np.sort(ready[np.argpartition(turns[ready], most)[:most]])


def _terms(plan: Plan) -> object:
    """What the owner consented to. It is the same in every plan of a study."""
    return plan.study, plan.formula, plan.bits
