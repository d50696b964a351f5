"""The calls of proto/fedshot.proto."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

import grpc
import msgspec
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from fedshot import limits
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.schedule import most_answers
from fedshot.protocol.wire import (
    EXPLANATIONS,
    OUTCOME_NAMES,
    SERVICE,
    Role,
    Signals,
    is_valid_id,
    payload_bytes,
    split_ids,
    token_claim,
)
from fedshot.results.result import Result
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server.counting import NotCounted, TooLate
from fedshot_server.credentials import TokenKey
from fedshot_server.ending import Unreliable
from fedshot_server.monitor import Monitor, describe
from fedshot_server.screening import listed_ids
from fedshot_server.state.head import Stage
from fedshot_server.stores import StoreError
from fedshot_server.writer import Overloaded, Writer

Request = TypeVar("Request", bound=Message)
Context = grpc.aio.ServicerContext[bytes, bytes]

PLANNING_SECONDS = 2.0
LONGEST_HOLD = 8.0
LONGEST_WAIT = 300.0

REFUSAL_STATUS: dict[int, StatusCode] = {
    pb.CONFLICT: StatusCode.ALREADY_EXISTS,
    pb.CLOSED: StatusCode.FAILED_PRECONDITION,
    pb.UNKNOWN_PLAN: StatusCode.FAILED_PRECONDITION,
    pb.NOT_ADMITTED: StatusCode.FAILED_PRECONDITION,
    pb.UNLISTED: StatusCode.FAILED_PRECONDITION,
}
RECEIPTS: dict[int, pb.SubmitResponse] = {
    outcome: pb.SubmitResponse(outcome=outcome) for outcome in (pb.COUNTED, pb.ALREADY_COUNTED)
}


class Refusal(Exception):
    def __init__(self, status: StatusCode, message: str) -> None:
        self.status, self.message = status, message

    @classmethod
    def of(cls, outcome: int) -> "Refusal":
        status = REFUSAL_STATUS.get(outcome, StatusCode.INVALID_ARGUMENT)
        return cls(status, f"{OUTCOME_NAMES[outcome]}: {EXPLANATIONS[outcome]}")


class Service:
    def __init__(self, writer: Writer, monitor: Monitor, token_key: TokenKey | None) -> None:
        self._writer, self._monitor, self._token_key = writer, monitor, token_key
        self._ledger = writer.ledger
        self._waiting = 0
        self._draining = False
        self._decoding = asyncio.Lock()

    def handlers(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            SERVICE,
            {
                "GetPlan": self._handler(self.get_plan, pb.GetPlanRequest, ["worker", "relay", "operator"]),
                "Submit": self._handler(self.submit, pb.SubmitRequest, ["worker", "relay"]),
                "SubmitBatch": self._handler(self.submit_batch, pb.SubmitBatchRequest, ["relay"]),
                "GetStatus": self._handler(self.get_status, pb.GetStatusRequest, ["operator"]),
                "GetResult": self._handler(self.get_result, pb.GetResultRequest, ["operator"]),
                "Withdraw": self._handler(self.withdraw, pb.WithdrawRequest, ["operator"]),
                "Close": self._handler(self.close, pb.CloseRequest, ["operator"]),
            },
        )

    def drain(self) -> None:
        """Answer the calls that are held for a plan, and hold no more."""
        self._draining = True
        self._writer.announce()

    async def get_plan(self, request: pb.GetPlanRequest) -> pb.GetPlanResponse:
        if request.worker and not is_valid_id(request.worker.encode()):
            raise Refusal.of(pb.BAD_ID)
        ledger = self._ledger
        sites = ledger.latest.study.sites
        if request.worker and sites is not None and request.worker.encode() not in listed_ids(sites):
            raise Refusal.of(pb.UNLISTED)
        if request.worker and ledger.latest.has_waves:
            turn = float(ledger.latest.noise(worker_keys([request.worker.encode()])).turns()[0])
            if not await self._hold_until_admitted(turn):
                if ledger.head.stage is Stage.HELD:
                    raise Refusal.of(pb.CLOSED)
                # Back well before its wave can go quiet, and the sooner the nearer its turn is.
                wait = ledger.head.terms.patience / 2 * max(0.1, 1 - ledger.latest.admit / max(turn, 1e-9))
                return pb.GetPlanResponse(wait_seconds=min(wait, LONGEST_WAIT), run=ledger.head.run)
            ledger.quiet.handed_out += 1
        return pb.GetPlanResponse(plan=ledger.latest.data, run=ledger.head.run, closed=ledger.head.closed)

    async def submit(self, request: pb.SubmitRequest) -> pb.SubmitResponse:
        payload, bits = request.payload, request.bits
        if len(payload) != payload_bytes(bits):
            raise Refusal.of(pb.WRONG_LENGTH)
        outcome = await self._writer.add(request.plan, bits, request.worker.encode(), payload)
        if isinstance(outcome, Exception):
            raise _refusal_for(outcome)
        if outcome not in RECEIPTS:
            raise Refusal.of(outcome)
        return RECEIPTS[outcome]

    async def submit_batch(self, request: pb.SubmitBatchRequest) -> pb.SubmitBatchResponse:
        workers, payloads = request.workers, request.payloads
        if not 1 <= workers.count(0) <= limits.MAX_BATCH_SIGNALS or workers[-1] != 0:
            raise Refusal(
                StatusCode.INVALID_ARGUMENT,
                f"a batch holds 1 to {limits.MAX_BATCH_SIGNALS} ids, each followed by a zero byte",
            )
        signals = Signals(request.plan, request.bits, split_ids(workers), payloads)
        outcomes = await self._writer.add_batch(signals, len(workers) + len(payloads))
        if isinstance(outcomes, Exception):
            raise _refusal_for(outcomes)
        return pb.SubmitBatchResponse(outcomes=outcomes)

    async def get_status(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return await self._writer.call(self._ledger.status)

    async def get_result(self, request: pb.GetResultRequest) -> pb.GetResultResponse:
        if result := await self._result_so_far():
            return pb.GetResultResponse(result=msgspec.json.encode(result).decode())
        return pb.GetResultResponse(result=(await self._writer.call(self._ledger.frozen_result)).decode())

    async def withdraw(self, request: pb.WithdrawRequest) -> pb.WithdrawResponse:
        worker = request.worker.encode()
        if not is_valid_id(worker):
            raise Refusal.of(pb.BAD_ID)
        await self._writer.call(self._ledger.withdraw, worker, request.request, request.allow_same)
        status = await self._writer.call(self._ledger.status)
        self._monitor.log.info("withdrawn", workers=status.workers)
        return pb.WithdrawResponse(status=status)

    async def close(self, request: pb.CloseRequest) -> pb.CloseResponse:
        if not request.force:  # asked first, so that no worker is turned away by a close that is refused
            result = await self._result_so_far()
            if result and not result.reliable:
                raise Unreliable(result)
        await self._writer.call(self._ledger.close, request.force)
        return pb.CloseResponse(status=await self._writer.call(self._ledger.status))

    async def _result_so_far(self) -> Result | None:
        """None once it is frozen. Signals keep arriving while it is decoded."""

        async def decode() -> Result | None:
            snapshot = await self._writer.call(self._ledger.mirror.snapshot)
            return await asyncio.to_thread(self._ledger.decoder.result, snapshot) if snapshot else None

        # A thread cannot be cancelled, so the turn ends with the decode, even if its caller has given up.
        await self._decoding.acquire()
        decoding = asyncio.create_task(decode())
        decoding.add_done_callback(lambda _: self._decoding.release())
        return await asyncio.shield(decoding)

    async def _hold_until_admitted(self, turn: float) -> bool:
        """A frozen study admits everyone, so that Submit can tell each whether it was counted.

        A held one must not: the worker would save a signal that cannot count once the study opens again.
        """
        ledger = self._ledger

        def admitted() -> bool:
            most = most_answers(ledger.latest.study.workers or 0, sum(ledger.head.counts[:-1]))
            has_room = ledger.quiet.handed_out < most or len(ledger.head.counts) >= limits.MAX_PLANS
            has_turn = turn < ledger.latest.admit and (has_room or ledger.head.closed)
            return has_turn or ledger.head.stage is Stage.FROZEN

        def may_wait() -> bool:
            is_held = ledger.head.stage is Stage.HELD
            return not (is_held or self._draining or self._waiting > limits.MAX_QUEUED_CALLS)

        if not self._writer.idle.is_set():  # a better plan may be on its way
            with suppress(TimeoutError):
                async with asyncio.timeout(PLANNING_SECONDS):
                    await self._writer.idle.wait()
        if admitted():
            return True
        self._waiting += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(1.5 * ledger.head.terms.patience, LONGEST_HOLD)):
                    while not admitted() and may_wait():
                        ledger.quiet.add_waiter(turn, ledger.latest.admit)
                        await self._writer.news.wait()
                        # If the new plan has no room for all, it goes by turn and not by order of arrival.
                        await asyncio.sleep(turn * min(ledger.head.terms.patience / 10, PLANNING_SECONDS))
        finally:
            self._waiting -= 1
        return admitted()

    def _handler(
        self, method: Callable[[Request], Awaitable[Message]], kind: type[Request], roles: Collection[Role]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        """Parses the request itself: gRPC would answer a malformed one with UNKNOWN and an exception."""

        async def handle(data: bytes, context: Context) -> bytes:
            try:
                request = kind.FromString(data)
                if self._token_key is not None:
                    _authorise(self._token_key, context, request, roles)
                return (await method(request)).SerializeToString()
            except Exception as error:
                refusal = _refusal_for(error)
                status, message = refusal.status, refusal.message
                if status == StatusCode.INTERNAL:
                    self._monitor.log.error("call failed", cause=describe(error))
                del refusal  # its traceback holds this frame
            self._monitor.failed_calls.labels(status.name.lower()).inc()
            context.set_code(status)
            context.set_details(message)
            return b""

        return grpc.unary_unary_rpc_method_handler(handle)


def _authorise(key: TokenKey, context: Context, request: Message, roles: Collection[Role]) -> None:
    header = next(
        (value for name, value in context.invocation_metadata() or () if name == "authorization"), ""
    )
    claim = key.verified_claim(str(header).removeprefix("Bearer "))
    if claim is None:
        problem = "the token is not one of this aggregator's" if header else "this aggregator needs a token"
        raise Refusal(StatusCode.UNAUTHENTICATED, problem)
    role = claim.partition(".")[0]
    if role not in roles:
        raise Refusal(StatusCode.PERMISSION_DENIED, f"this call needs the token of the {' or '.join(roles)}")
    if role == "worker" and isinstance(request, pb.SubmitRequest | pb.GetPlanRequest):
        anonymous = isinstance(request, pb.GetPlanRequest) and not request.worker
        if not anonymous and claim != token_claim("worker", request.worker.encode()):
            raise Refusal(StatusCode.PERMISSION_DENIED, "the token belongs to another worker")


def _refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case DecodeError():
            return Refusal(StatusCode.INVALID_ARGUMENT, "the request is not a valid message")
        case NotCounted():
            return Refusal(StatusCode.NOT_FOUND, str(error))
        case TooLate() | Unreliable():
            return Refusal(StatusCode.FAILED_PRECONDITION, str(error))
        case Overloaded():  # RESOURCE_EXHAUSTED is gRPC's word for a message that is too large
            return Refusal(StatusCode.UNAVAILABLE, str(error))
        case StoreError():
            return Refusal(StatusCode.UNAVAILABLE, "the aggregator cannot use its state; its log says why")
    return Refusal(StatusCode.INTERNAL, "the aggregator failed; its log says why")
