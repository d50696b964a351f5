"""A result from signals that are at hand, with no service and no state."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from bitarray import bitarray
from msgspec.structs import replace

from fedshot.errors import InputError
from fedshot.methods import build_estimator
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Finding
from fedshot.protocol.steps import tally_payloads
from fedshot.protocol.wire import EXPLANATIONS, OUTCOME_NAMES, Signals
from fedshot.results.decoding import decode_result
from fedshot.results.result import Result
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server.screening import screen


class OneSignal(Protocol):
    """As `fedshot_worker.encode` and `read_signal_files` give it."""

    @property
    def plan(self) -> int: ...
    @property
    def worker(self) -> str: ...
    @property
    def payload(self) -> bitarray: ...


def combine(plan: Plan | str | Path, signals: Iterable[OneSignal]) -> Result:
    """The result that an aggregator would give. A copy of a signal counts once, and a bad one stops it."""
    plan = plan if isinstance(plan, Plan) else Plan.from_file(plan)
    if plan.has_waves:
        raise InputError(
            f"{plan.method} has several plans, so it needs an aggregator; or set downlink = false"
        )
    estimator = build_estimator(plan)

    payloads: dict[str, bytes] = {}
    for signal in signals:
        if signal.plan != plan.fingerprint:
            raise InputError(f"the signal of {signal.worker!r} answers another plan, such as another round's")
        if len(signal.payload) != estimator.layout.bits:
            raise _refusal(signal.worker, pb.WRONG_LENGTH)
        if payloads.setdefault(signal.worker, signal.payload.tobytes()) != signal.payload.tobytes():
            raise InputError(
                f"there are two different signals from {signal.worker!r}; leave out the older one"
            )

    ids = [worker.encode(errors="surrogatepass") for worker in payloads]
    batch = Signals(plan.fingerprint, estimator.layout.bits, ids, b"".join(payloads.values()))
    if not batch:
        raise InputError("there are no signals to combine")
    for worker, outcome in zip(payloads, screen(estimator, batch).tolist(), strict=True):
        if outcome != pb.COUNTED:
            raise _refusal(worker, outcome)
    result = decode_result([Wave(estimator, tally_payloads(estimator, batch.table, worker_keys(ids)))])
    if missing := [site for site in plan.study.sites or () if site not in payloads]:
        finding = Finding("missing-sites", f"there is no signal from {', '.join(missing)}", fatal=False)
        result = replace(result, findings=[*result.findings, finding])
    return result


def _refusal(worker: str, outcome: int) -> InputError:
    return InputError(f"the signal of {worker!r}: {OUTCOME_NAMES[outcome]}: {EXPLANATIONS[outcome]}")
