"""The work of one process: encode, save and send the signals of some workers, plan by plan."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedshot.arrays import Floats, Ids, Ints, Words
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
from fedshot_worker.client import Client
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.outbox import Outbox, Saved, outbox_path, row_digests
from fedshot_worker.receipt import Receipt
from fedshot_worker.relays import batch_size
from fedshot_worker.single import within_budget

PlanFor = Callable[[bytes], tuple[Plan, int]]


@dataclass(frozen=True)
class Job:
    plan_data: bytes  # of the plan to which the owner consented; as bytes, since its fingerprint is of those
    run: int
    rows: Rows
    ids: Ids
    outbox: str | Path | None

    def select(self, workers: Ints) -> "Job":
        return replace(self, rows=self._rows_of(workers), ids=self.ids[workers])

    def send(self, endpoint: Endpoint, relay: bool, advance: Advance) -> Receipt:
        receipt, budget = Receipt(), Plan.from_bytes(self.plan_data).bits
        with Client(endpoint) as client:
            for saved in self.signals(client.plan):
                if relay:
                    answer, size = client.submit_batch(saved.signals)
                    advance(len(answer))
                else:
                    answer, size = client.submit_each(within_budget(saved.signals, budget), advance)
                if pb.UNKNOWN_PLAN in answer:
                    raise FedshotError(
                        "UNKNOWN_PLAN: the signal answers a plan that the aggregator does not have, and "
                        "a worker makes one signal for a study; serve that plan, or give the study a new seed"
                    )
                outcomes = np.frombuffer(answer, np.uint8).copy()
                # The aggregator was sent a repeat, but to the owner these are new rows that it refuses.
                outcomes[saved.changed & (outcomes == pb.ALREADY_COUNTED)] = pb.CONFLICT
                receipt.stale += int((saved.changed & (outcomes == pb.COUNTED)).sum())
                receipt.add(saved.signals, outcomes.tobytes(), size)
        return receipt

    def signals(self, plan_for: PlanFor | None) -> Iterator[Saved]:
        """Each worker's one signal, once it is on disk. `plan_for` waits for a plan that admits a worker."""
        plan = Plan.from_bytes(self.plan_data)
        keys = worker_keys(self.ids)
        turns = plan.noise(keys).turns()
        used = len(keys) == 1  # a lone worker cannot pace itself, so it asks the aggregator to
        with closing(
            Outbox(outbox_path(self.outbox, plan, self.run), self.ids, row_digests(self.rows))
        ) as outbox:
            while True:
                yield from outbox.earlier()
                waiting = np.flatnonzero(outbox.unsaved)
                if not len(waiting):
                    return
                ready = waiting[turns[waiting] < plan.admit]
                if plan.has_waves:
                    if used or not len(ready):
                        assert plan_for is not None
                        plan, ready = self._next_plan(plan, plan_for, waiting, turns)
                    ready, used = _paced(ready, turns, len(keys) - len(waiting)), True
                yield from self._encode(plan, ready, keys, outbox)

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

    def _encode(self, plan: Plan, workers: Ints, keys: Words, outbox: Outbox) -> Iterator[Saved]:
        """Stops early if another process has saved signals for any of this job's workers."""
        with plan_arithmetic():
            estimator = build_estimator(plan)  # checks the signal's length against the budget
        size = batch_size(estimator.layout.bytes)
        for start in range(0, len(workers), size):
            part = workers[start : start + size]
            with plan_arithmetic():
                payloads = encode_rows(estimator, self._rows_of(part), keys[part]).tobytes()
            signals = Signals(plan.fingerprint, estimator.layout.bits, self.ids[part].tolist(), payloads)
            if not outbox.save(signals, part):
                return
            yield Saved(signals, np.zeros(len(part), bool))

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
