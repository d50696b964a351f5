"""One worker's signal, as it crosses the worker's API, and as a signal file or a radio frame."""

import zlib
from binascii import crc_hqx
from dataclasses import dataclass

from bitarray import bitarray
from google.protobuf.message import DecodeError

from fedshot.errors import FedshotError, InputError
from fedshot.protocol.wire import EXPLANATIONS, OUTCOME_NAMES, Signals, payload_bytes
from fedshot.v1 import fedshot_pb2 as pb

CHECK_BYTES = 2  # at the end of a radio frame


class Malformed(InputError):
    """A file or a frame that holds no signal to pass on. `outcome` names the kind of fault."""

    def __init__(self, outcome: str, reason: str) -> None:
        super().__init__(reason)
        self.outcome = outcome

    @classmethod
    def of(cls, outcome: int) -> "Malformed":
        """As the aggregator would refuse it."""
        return cls(OUTCOME_NAMES[outcome], EXPLANATIONS[outcome])


@dataclass(frozen=True)
class Signal:
    plan: int  # its fingerprint
    worker: str
    payload: bitarray

    @classmethod
    def from_packed(cls, plan: int, worker: str, packed: bytes, bits: int) -> "Signal":
        if len(packed) != payload_bytes(bits):
            raise Malformed.of(pb.WRONG_LENGTH)
        payload = bitarray(endian="big")
        payload.frombytes(packed)
        if payload[bits:].any():
            raise Malformed.of(pb.BAD_PADDING)
        return cls(plan, worker, payload[:bits])

    @classmethod
    def from_frame(cls, plan: int, worker: str, frame: bytes, bits: int) -> "Signal":
        return cls.from_packed(plan, worker, checked_payload(plan, worker.encode(), frame, bits), bits)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Signal":
        """From a signal file. Older ones have no checksum, and must then hold a request and nothing else."""
        try:
            file = pb.SignalFile.FromString(data)
        except DecodeError:
            file = None
        if file is None or not file.bits:
            raise InputError("not a signal file, or one that is cut short")
        request = pb.SubmitRequest(plan=file.plan, worker=file.worker, payload=file.payload, bits=file.bits)
        content = request.SerializeToString()
        is_whole = (
            file.checksum == zlib.crc32(content) if file.HasField("checksum") else len(data) == len(content)
        )
        if not is_whole:
            raise Malformed("DAMAGED", "the signal file fails its checksum; copy it or encode it again")
        return cls.from_packed(file.plan, file.worker, file.payload, file.bits)

    def to_bytes(self) -> bytes:
        """The content of a signal file. The checksum comes first, so that no cut can take it off."""
        content = self.request.SerializeToString()
        return pb.SignalFile(checksum=zlib.crc32(content)).SerializeToString() + content

    @property
    def request(self) -> pb.SubmitRequest:
        return pb.SubmitRequest(
            plan=self.plan, worker=self.worker, payload=self.packed, bits=len(self.payload)
        )

    @property
    def packed(self) -> bytes:
        """The payload, filled up to a whole byte."""
        return bitarray(self.payload, endian="big").tobytes()

    @property
    def frame(self) -> bytes:
        """The payload and its check, for a link that carries the id by itself."""
        return self.packed + frame_check(self.plan, self.worker.encode(), self.packed)


def frame_check(plan: int, worker: bytes, packed: bytes) -> bytes:
    """CRC-16/CCITT-FALSE. A frame names neither its plan nor its id, and would decode under any."""
    return crc_hqx(plan.to_bytes(8) + worker + packed, 0xFFFF).to_bytes(CHECK_BYTES)


def checked_payload(plan: int, worker: bytes, frame: bytes, bits: int) -> bytes:
    width = payload_bytes(bits)
    if len(frame) == width:
        raise Malformed(
            "NO_CHECK",
            "the frame lacks its 2-byte check; upgrade fedshot on the device and run `encode --raw` again, "
            "or have its firmware append the CRC-16 that docs/protocol.md gives",
        )
    if len(frame) != width + CHECK_BYTES:
        raise Malformed.of(pb.WRONG_LENGTH)
    packed = frame[:width]
    if frame[width:] != frame_check(plan, worker, packed):
        raise Malformed(
            "BAD_CHECK", "the frame fails its check: it is damaged, or was made under another plan or id"
        )
    return packed


def within_budget(signals: Signals, budget: int) -> list[Signal]:
    """Each signal by itself. This is the last check before a worker sends one."""
    singles = [
        Signal.from_packed(signals.plan, worker.decode(), packed.tobytes(), signals.bits)
        for worker, packed in zip(signals.ids, signals.table, strict=True)
    ]
    for signal in singles:
        if len(signal.payload) > budget:
            raise FedshotError(f"a signal has {len(signal.payload)} bits, and the budget is {budget}")
    return singles
