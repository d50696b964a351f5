"""Calls to an aggregator. Each is repeated, with the same bytes, until it is answered or time runs out."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import grpc
import msgspec
import tenacity
from grpc import StatusCode

from fedshot.errors import FedshotError
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import ACCEPTED, EXPLANATIONS, OUTCOME_NAMES, Role, Signals, join_ids
from fedshot.results.result import Result
from fedshot.system.address import Address
from fedshot.system.progress import Advance, ignore_progress
from fedshot.v1 import fedshot_pb2 as pb
from fedshot.v1.fedshot_pb2_grpc import AggregatorStub
from fedshot_worker.endpoint import Endpoint, as_endpoint
from fedshot_worker.single import Signal

T = TypeVar("T")

RETRYABLE = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED)
# gRPC reports these as UNAVAILABLE too, but no retry can mend them.
UNTRUSTED = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification Check failed", "is not in peer certificate")
NO_TLS = "WRONG_VERSION_NUMBER"
REFUSALS = {OUTCOME_NAMES[outcome]: outcome for outcome in EXPLANATIONS}

CALL_SECONDS = 60.0
DECODE_SECONDS = 1_800.0
CALLS_IN_FLIGHT = 256
LONGEST_WAIT = 300.0


class Status(msgspec.Struct, frozen=True):
    workers: int  # counted so far
    closed: bool
    expected_workers: int | None
    waves: list[int]  # the workers counted under each plan
    method: str
    bits: int
    missing: list[str]  # the sites that the study lists, and that are not counted

    @classmethod
    def of(cls, status: pb.GetStatusResponse) -> "Status":
        return cls(
            workers=status.workers,
            closed=status.closed,
            expected_workers=status.expected_workers or None,
            waves=list(status.waves),
            method=status.method,
            bits=status.bits,
            missing=list(status.missing),
        )


class Client:
    """One connection. `status`, `result`, `withdraw` and `close_study` are the operator's calls."""

    def __init__(self, server: Endpoint | str) -> None:
        self.endpoint = as_endpoint(server)
        self._channel = self.endpoint.open_channel()
        self._stub = AggregatorStub(self._channel)
        self._failing_since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()

    def status(self) -> Status:
        return Status.of(self._call(self._stub.GetStatus, pb.GetStatusRequest(), "operator"))

    def watch(self, interval: float = 0.5) -> Iterator[Status]:
        """The status each time it changes, until the study is closed."""
        yield (current := self.status())
        while not current.closed:
            time.sleep(interval)
            if (latest := self.status()) != current:
                yield (current := latest)

    def result(self) -> Result:
        """The frozen result, or while the study is open, the result so far."""
        answer = self._call(self._stub.GetResult, pb.GetResultRequest(), "operator", seconds=DECODE_SECONDS)
        try:
            return msgspec.json.decode(answer.result, type=Result)
        except (ValueError, RecursionError) as error:
            raise FedshotError(f"the aggregator's result cannot be read: {error}") from None

    def withdraw(self, worker: str) -> Status:
        """Take a worker's signal out of the open study, so that the worker can send another."""
        answer = self._call(self._stub.Withdraw, pb.WithdrawRequest(worker=worker), "operator")
        return Status.of(answer.status)

    def close_study(self, *, force: bool = False) -> Status:
        """Without `force`, a study whose result is not reliable is left open, with an error that says why."""
        answer = self._call(
            self._stub.Close, pb.CloseRequest(force=force), "operator", seconds=DECODE_SECONDS
        )
        return Status.of(answer.status)

    def is_healthy(self) -> bool:
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        check = health_pb2_grpc.HealthStub(self._channel).Check
        answer = self._call(check, health_pb2.HealthCheckRequest(), "operator", seconds=5)
        return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)

    def plan(self, worker: bytes = b"") -> tuple[Plan, int]:
        """The latest plan, and the aggregator's run. Given a worker, waits for a plan that admits it."""
        while True:
            answer = self._call(
                self._stub.GetPlan, pb.GetPlanRequest(worker=worker.decode()), "worker", worker
            )
            if not answer.wait_seconds > 0:
                return Plan.from_bytes(answer.plan), answer.run
            time.sleep(min(answer.wait_seconds, LONGEST_WAIT))

    def submit_batch(self, signals: Signals) -> tuple[bytes, int]:
        """The outcome of each signal, and the size of the message."""
        request = pb.SubmitBatchRequest(
            plan=signals.plan, bits=signals.bits, workers=join_ids(signals.ids), payloads=signals.payloads
        )
        outcomes = self._call(self._stub.SubmitBatch, request, "relay").outcomes
        if len(outcomes) != len(signals) or not set(outcomes) <= {*ACCEPTED, *EXPLANATIONS}:
            raise FedshotError("the aggregator's answer does not have an outcome for each signal")
        return outcomes, request.ByteSize()

    def submit_each(self, signals: Sequence[Signal], advance: Advance = ignore_progress) -> tuple[bytes, int]:
        """The same, with a Submit for each signal."""
        requests = [signal.request for signal in signals]
        outcomes = bytearray(len(signals))

        def submit_unanswered() -> None:
            calls: deque[tuple[int, grpc.Future[pb.SubmitResponse]]] = deque()

            def settle_oldest() -> None:
                position, call = calls.popleft()
                outcomes[position] = _outcome(call)
                self._failing_since = None
                advance(1)

            with ExitStack() as cleanup:
                cleanup.callback(lambda: [call.cancel() for _, call in calls])
                for position in range(outcomes.index(0), len(signals)):
                    metadata = self.endpoint.metadata("worker", signals[position].worker.encode())
                    calls.append((position, self._stub.Submit.future(requests[position], metadata=metadata)))
                    # While the aggregator is away, one call is enough to look for it.
                    if len(calls) >= CALLS_IN_FLIGHT or self._failing_since is not None:
                        settle_oldest()
                while calls:
                    settle_oldest()

        self._persist(submit_unanswered)
        return bytes(outcomes), sum(request.ByteSize() for request in requests)

    def _call(
        self, method: Any, request: object, role: Role, worker: bytes = b"", seconds: float = CALL_SECONDS
    ) -> Any:
        metadata = self.endpoint.metadata(role, worker)
        return self._persist(lambda: method(request, timeout=seconds, metadata=metadata))

    def _persist(self, attempt: Callable[[], T]) -> T:
        """Calls fail at once while there is no connection, and say why; wait_for_ready would hide that."""

        def out_of_time(state: tenacity.RetryCallState) -> bool:
            self._failing_since = self._failing_since or time.monotonic()
            return time.monotonic() - self._failing_since >= self.endpoint.timeout

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            wait=tenacity.wait_random_exponential(0.05, max=1),
            stop=out_of_time,
            reraise=True,
        )
        self._failing_since = None
        try:
            return retrying(attempt)
        except grpc.RpcError as error:
            raise FedshotError(self._explain(error)) from None

    def _explain(self, error: grpc.RpcError) -> str:
        address, details = self.endpoint.address, error.details() or ""
        if any(sign in details for sign in UNTRUSTED):
            return f"the certificate of {address} is not trusted for that name; give its authority with --ca"
        if NO_TLS in details:
            return f"{address} does not speak TLS; leave out the CA and the token"
        if not _is_retryable(error):
            return f"the aggregator at {address} refused the call ({error.code().name}): {details}"
        cause = details.rpartition("last error: ")[2].rpartition(f":{Address.parse(address).port}: ")[2]
        if not self.endpoint.uses_tls and "last error" in details and "refused" not in cause:
            cause += "; if it uses TLS, give --ca and a token"
        return f"cannot reach the aggregator at {address} after {self.endpoint.timeout:g} s: {cause}"


class _Unanswered(grpc.RpcError):
    def code(self) -> StatusCode:
        return StatusCode.DEADLINE_EXCEEDED

    def details(self) -> str:
        return "no answer"


def _outcome(call: "grpc.Future[pb.SubmitResponse]") -> int:
    try:
        outcome = call.result(CALL_SECONDS).outcome  # a deadline in the call would take 17 bytes of uplink
    except grpc.FutureTimeoutError:
        call.cancel()
        raise _Unanswered from None
    except grpc.RpcError as error:
        refusal = REFUSALS.get((error.details() or "").partition(":")[0])
        if refusal is None:
            raise
        return refusal
    if outcome not in ACCEPTED:
        raise FedshotError("the aggregator's answer does not say that the signal was counted")
    return outcome


def _is_retryable(error: BaseException) -> bool:
    if not isinstance(error, grpc.RpcError) or error.code() not in RETRYABLE:
        return False
    return not any(sign in (error.details() or "") for sign in (*UNTRUSTED, NO_TLS))
