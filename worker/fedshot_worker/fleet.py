"""Workers from a table: one with `send` or `encode`, many with a `Fleet`."""

from pathlib import Path
from typing import get_args

import numpy as np

from fedshot.arrays import Ids
from fedshot.errors import InputError, unknown
from fedshot.methods import build_estimator
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import read_rows
from fedshot.protocol.wire import checked_id
from fedshot.system.address import DEFAULT_ADDRESS
from fedshot.system.progress import Advance, ignore_progress
from fedshot.table import Source
from fedshot.uplinks import uplink_for
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker.changes import IfChanged
from fedshot_worker.client import Client
from fedshot_worker.consent import ANYTHING, Consent
from fedshot_worker.endpoint import Endpoint, as_endpoint
from fedshot_worker.job import Job, plan_arithmetic
from fedshot_worker.receipt import Receipt, Refused
from fedshot_worker.single import Signal, within_budget

MAX_PROCESSES = 256


class Fleet:
    """The workers of one table, with the plan in hand and their rows checked. Nothing is sent until `send`.

    With `worker`, all rows are that one's. Otherwise ids are the values of `worker_column`, or of the
    study's, or else row numbers from 1. An `id_prefix` and a colon before each tells two tables' ids apart.
    `part=(i, n)` keeps every nth worker, starting with number i from 0. A `plan`, or the path of one, takes
    the place of GetPlan.

    Signals are saved in the folder `outbox`. If a worker's rows have changed since, `if_changed` decides:
    "refuse" raises InputError, "keep" sends the saved signal, and "replace" makes a new one.
    """

    def __init__(
        self,
        data: Source,
        server: Endpoint | str = DEFAULT_ADDRESS,
        *,
        worker: str | None = None,
        worker_column: str | None = None,
        id_prefix: str = "",
        part: tuple[int, int] = (0, 1),
        plan: Plan | str | Path | None = None,
        consent: Consent = ANYTHING,
        outbox: str | Path | None = None,
        if_changed: IfChanged = "refuse",
    ) -> None:
        if if_changed not in get_args(IfChanged):
            raise unknown("if_changed", str(if_changed), get_args(IfChanged))
        if not 0 <= part[0] < part[1]:
            raise InputError(f"there is no part {part[0]} of {part[1]}: parts are numbered from 0")
        only_id = None if worker is None else checked_id(worker)
        if isinstance(data, str | Path) and data != "-" and not Path(data).exists():
            raise InputError(f"{data}: no such file")  # now, not after waiting for the aggregator
        self._endpoint = as_endpoint(server)
        if plan is None:
            with Client(self._endpoint) as client:
                self.plan, run = client.plan()
        else:
            self.plan, run = require_only_plan(plan if isinstance(plan, Plan) else Plan.from_file(plan)), 0
        consent.check(self.plan)
        with plan_arithmetic():
            build_estimator(self.plan)

        if only_id is None and worker_column is None and self.plan.study.worker_column is not None:
            worker_column = self.plan.study.worker_column
            consent.check_columns([worker_column])  # its values leave as ids
        found = read_rows(data, self.plan, worker_column, one_worker=only_id is not None, with_digests=True)
        self.dropped_rows, self.note = found.dropped, found.note
        ids = found.ids if only_id is None else np.array([only_id])
        whole = Job(
            plan_data=self.plan.data,
            run=run,
            rows=found.rows,
            ids=_prefixed(id_prefix, ids),
            outbox=outbox,
            digests=found.digests,
            numbered=only_id is None and worker_column is None,
            if_changed=if_changed,
            consent=consent,
        )
        self.job = whole if part[1] == 1 else whole.select(np.arange(part[0], len(ids), part[1]))

    def __len__(self) -> int:
        return len(self.job.ids)

    @property
    def privacy(self) -> str:
        """What the aggregator can learn."""
        return uplink_for(self.plan.study).privacy(self.plan.study)

    def send(self, *, processes: int = 1, relay: bool = False, advance: Advance = ignore_progress) -> Receipt:
        """A Submit for each worker or, with `relay`, batches. Refusals are in the receipt.

        More than one process needs the usual `if __name__ == "__main__":` around the calling script.
        """
        if not 1 <= processes <= MAX_PROCESSES:
            raise InputError(f"the number of processes must be from 1 to {MAX_PROCESSES}")
        job, receipt = _only_listed(self.job, self.plan.study.sites)
        if len(self._endpoint.tokens) > 1 and not relay:
            for worker in job.ids.tolist():  # a missing token stops the fleet before it starts
                self._endpoint.metadata("worker", worker)
        processes = min(processes, len(job.ids))
        if processes == 1:
            receipt += job.send(self._endpoint, relay, advance)
        elif processes > 1:
            from fedshot_worker.processes import send_in_processes

            job.check()  # one process must not send while another refuses
            receipt += send_in_processes(job, processes, self._endpoint, relay, advance)
        return receipt

    def signal(self) -> tuple[Signal, Receipt]:
        """The signal of a single worker, and a receipt that says whether it is stale or a replacement."""
        ready = self.job.only_signal()
        [signal] = within_budget(ready.signals, self.plan.bits)
        return signal, Receipt(stale=int(ready.stale[0]), replaced=int(ready.made[0] > 1))


def send(
    data: Source,
    worker: str,
    server: Endpoint | str = DEFAULT_ADDRESS,
    *,
    plan: Plan | str | Path | None = None,
    consent: Consent = ANYTHING,
    outbox: str | Path | None = None,
    if_changed: IfChanged = "refuse",
) -> Receipt:
    """Send one worker's signal, from all rows of a file, a data frame or a dict of arrays.

    Raises FedshotError unless the worker is counted. Sending again is safe.
    """
    receipt = Fleet(
        data, server, worker=worker, plan=plan, consent=consent, outbox=outbox, if_changed=if_changed
    ).send()
    receipt.raise_if_refused()
    return receipt


def encode(
    data: Source,
    worker: str,
    plan: Plan | str | Path,
    *,
    consent: Consent = ANYTHING,
    outbox: str | Path | None = None,
    if_changed: IfChanged = "refuse",
) -> Signal:
    """One worker's signal, for a link that is not gRPC. The same rows give the saved one again."""
    one = Fleet(data, worker=worker, plan=plan, consent=consent, outbox=outbox, if_changed=if_changed)
    return one.signal()[0]


def _only_listed(job: Job, sites: tuple[str, ...] | None) -> tuple[Job, Receipt]:
    """The other workers are refused here. Their signals would leave in vain, and no wave would admit them."""
    receipt = Receipt()
    if sites is None:
        return job, receipt
    is_listed = np.isin(job.ids, [site.encode() for site in sites])
    for worker in job.ids[~is_listed].tolist():
        receipt.refuse(Refused.worker(worker, pb.UNLISTED))
    return job.select(np.flatnonzero(is_listed)), receipt


def _prefixed(prefix: str, ids: Ids) -> Ids:
    if not prefix:
        return ids
    # The colon keeps row 1 of "day1" apart from row 11 of "day".
    prefixed = np.char.add(checked_id(f"{prefix}:"), ids)
    checked_id(bytes(prefixed[np.char.str_len(prefixed).argmax()]))
    return prefixed


def require_only_plan(plan: Plan) -> Plan:
    if plan.has_waves:
        raise InputError(
            f"{plan.method} has several plans, so a file cannot hold it; set downlink = false in the study, "
            "with a method that has one plan"
        )
    return plan
