"""Calls to an aggregator. Each is repeated, with the same bytes, until it is answered or time runs out."""

import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import grpc
import msgspec
from grpc import StatusCode

from fedshot.errors import FedshotError
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import ACCEPTED, EXPLANATIONS, OUTCOME_NAMES, Role, Signals, checked_id
from fedshot.results.result import Result
from fedshot.system.progress import Advance, ignore_progress
from fedshot.v1 import fedshot_pb2 as pb
from fedshot.v1.fedshot_pb2_grpc import AggregatorStub
from fedshot_worker.batches import Batches, BatchSize
from fedshot_worker.endpoint import Endpoint, as_endpoint
from fedshot_worker.failures import explain, is_retryable, is_too_large
from fedshot_worker.single import Signal

T = TypeVar("T")

REFUSALS = {OUTCOME_NAMES[outcome]: outcome for outcome in EXPLANATIONS}

CALL_SECONDS = 60.0
DECODE_SECONDS = 1_800.0
CALLS_IN_FLIGHT = 256
LONGEST_WAIT = 300.0
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0  # seconds between attempts


class Status(msgspec.Struct, frozen=True):
    workers: int  # counted so far
    closed: bool
    held: bool  # closed, but it keeps its signals and can open again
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
            held=status.held,
            expected_workers=status.expected_workers or None,
            waves=list(status.waves),
            method=status.method,
            bits=status.bits,
            missing=list(status.missing),
        )


class Client:
    """One connection. `status`, `result`, `withdraw` and `close_study` are the operator's calls.

    `keep_trying` is told why a call failed. While it answers True, the endpoint's timeout does not run.
    """

    def __init__(
        self, server: Endpoint | str, *, keep_trying: Callable[[str], bool] = lambda cause: False
    ) -> None:
        self.endpoint = as_endpoint(server)
        self._keep_trying = keep_trying
        self._failing_since: float | None = None
        self._batch_size = BatchSize()
        self._connect()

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

    def withdraw(self, worker: str, *, allow_same: bool = False) -> Status:
        """Take a worker's signal out of the study, so that the worker can send another.

        The signal that was withdrawn is refused from then on, unless `allow_same`.
        """
        checked_id(worker)
        # By this number the aggregator knows a retry, which must not take the worker's next signal too.
        request = pb.WithdrawRequest(
            worker=worker, request=int.from_bytes(os.urandom(8)), allow_same=allow_same
        )
        return Status.of(self._call(self._stub.Withdraw, request, "operator").status)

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

    def is_closed(self) -> bool:
        """Any role may ask."""
        return bool(self._call(self._stub.GetPlan, pb.GetPlanRequest(), "worker").closed)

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
        request = signals.request()
        return self._persist(lambda: self._try_batch(request, len(signals))), request.ByteSize()

    def submit_in_batches(self, signals: Signals, advance: Advance = ignore_progress) -> tuple[bytes, int]:
        """The same, in as many calls as the link needs."""
        batches, outcomes, message_bytes = Batches(signals), bytearray(), 0

        def submit_unanswered() -> None:
            nonlocal message_bytes
            while len(outcomes) < len(signals):
                request, count = batches.starting_at(len(outcomes), self._batch_size.bytes)
                size, started = request.ByteSize(), time.monotonic()
                try:
                    outcomes.extend(self._try_batch(request, count))
                except grpc.RpcError as error:
                    if is_too_large(error) and count > 1:
                        self._batch_size.too_large(size)
                        continue
                    self._batch_size.failed(size)
                    raise
                was_full = len(outcomes) < len(signals)
                self._batch_size.answered(size, time.monotonic() - started, was_full)
                self._failing_since = None
                message_bytes += size
                advance(count)

        self._persist(submit_unanswered)
        return bytes(outcomes), message_bytes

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

    def _connect(self) -> None:
        self._channel = self.endpoint.open_channel()
        self._stub = AggregatorStub(self._channel)

    def _try_batch(self, request: pb.SubmitBatchRequest, count: int) -> bytes:
        try:
            answer = self._stub.SubmitBatch(
                request, timeout=CALL_SECONDS, metadata=self.endpoint.metadata("relay")
            )
        except grpc.RpcError as error:
            if error.code() == StatusCode.DEADLINE_EXCEEDED:
                # On this connection, the next call would queue behind the rest of the batch.
                self._channel.close()
                self._connect()
            raise
        if len(answer.outcomes) != count or not set(answer.outcomes) <= {*ACCEPTED, *EXPLANATIONS}:
            raise FedshotError("the aggregator's answer does not have an outcome for each signal")
        return answer.outcomes

    def _call(
        self, method: Any, request: object, role: Role, worker: bytes = b"", seconds: float = CALL_SECONDS
    ) -> Any:
        metadata = self.endpoint.metadata(role, worker)
        return self._persist(lambda: method(request, timeout=seconds, metadata=metadata))

    def _persist(self, attempt: Callable[[], T]) -> T:
        """Calls fail at once while there is no connection, and say why; wait_for_ready would hide that."""
        self._failing_since, pause = None, FIRST_PAUSE
        while True:
            try:
                return attempt()
            except grpc.RpcError as error:
                if not is_retryable(error) or self._is_out_of_time(error):
                    raise FedshotError(explain(error, self.endpoint, timed_out=True)) from None
            time.sleep(random.uniform(0, pause))  # so that a fleet does not come back all at once
            pause = min(2 * pause, LONGEST_PAUSE)

    def _is_out_of_time(self, error: grpc.RpcError) -> bool:
        now = time.monotonic()
        if self._keep_trying(explain(error, self.endpoint, timed_out=False)):
            self._failing_since = now
            return False
        self._failing_since = self._failing_since or now
        return now - self._failing_since >= self.endpoint.timeout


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
