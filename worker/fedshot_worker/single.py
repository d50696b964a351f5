"""One worker's signal, as it crosses the worker's API."""

from dataclasses import dataclass

from bitarray import bitarray
from google.protobuf.message import DecodeError

from fedshot.errors import FedshotError, InputError
from fedshot.protocol.wire import EXPLANATIONS, OUTCOME_NAMES, Signals, payload_bytes
from fedshot.v1 import fedshot_pb2 as pb


class Malformed(InputError):
    """A payload that the aggregator would refuse with this outcome."""

    def __init__(self, outcome: int) -> None:
        super().__init__(EXPLANATIONS[outcome])
        self.outcome = OUTCOME_NAMES[outcome]


@dataclass(frozen=True)
class Signal:
    plan: int  # its fingerprint
    worker: str
    payload: bitarray

    @classmethod
    def from_frame(cls, plan: int, worker: str, frame: bytes, bits: int) -> "Signal":
        if len(frame) != payload_bytes(bits):
            raise Malformed(pb.WRONG_LENGTH)
        payload = bitarray(endian="big")
        payload.frombytes(frame)
        if payload[bits:].any():
            raise Malformed(pb.BAD_PADDING)
        return cls(plan, worker, payload[:bits])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Signal":
        try:
            request = pb.SubmitRequest.FromString(data)
        except DecodeError:
            request = None
        if request is None or not request.bits:
            raise InputError("not a signal file")
        return cls.from_frame(request.plan, request.worker, request.payload, request.bits)

    def to_bytes(self) -> bytes:
        """The content of a signal file."""
        return self.request.SerializeToString()

    @property
    def request(self) -> pb.SubmitRequest:
        return pb.SubmitRequest(
            plan=self.plan, worker=self.worker, payload=self.frame, bits=len(self.payload)
        )

    @property
    def frame(self) -> bytes:
        """The payload alone, for a link that carries the id by itself."""
        return bitarray(self.payload, endian="big").tobytes()


def within_budget(signals: Signals, budget: int) -> list[Signal]:
    """Each signal by itself. This is the last check before a worker sends one."""
    singles = [
        Signal.from_frame(signals.plan, worker.decode(), frame.tobytes(), signals.bits)
        for worker, frame in zip(signals.ids, signals.table, strict=True)
    ]
    for signal in singles:
        if len(signal.payload) > budget:
            raise FedshotError(f"a signal has {len(signal.payload)} bits, and the budget is {budget}")
    return singles
