"""What both ends of proto/fedshot.proto share: signals in columns, outcomes and tokens."""

from base64 import urlsafe_b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Literal

import numpy as np

from fedshot import limits
from fedshot.arrays import Bools, Payloads
from fedshot.errors import InputError
from fedshot.v1 import fedshot_pb2 as pb

SERVICE = "fedshot.v1.Aggregator"

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    # No bandwidth probes, and no offer of compression or binary headers: a fifth of a worker's uplink.
    ("grpc.http2.true_binary", 0),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.compression_enabled_algorithms_bitset", 1),
)

OUTCOME_NAMES: dict[int, str] = {outcome: name for name, outcome in pb.Outcome.items()}
ACCEPTED = (pb.COUNTED, pb.ALREADY_COUNTED)
EXPLANATIONS: dict[int, str] = {
    pb.CONFLICT: (
        "a different signal was already counted under this id, and the first stands "
        "until the operator takes it out with `fedshot withdraw`; or this very signal was withdrawn"
    ),
    pb.CLOSED: "the study is closed, and this signal was not counted",
    pb.UNKNOWN_PLAN: "the signal answers a plan that is not one of this study's",
    pb.NOT_ADMITTED: "the plan does not admit this worker, which must wait for a later one",
    pb.BAD_ID: f"a worker id must be 1 to {limits.MAX_ID_BYTES} bytes of UTF-8, none of them zero",
    pb.WRONG_LENGTH: "the payload does not have the number of bits that the plan asks for",
    pb.BAD_PADDING: "the bits after the payload's last field are not zero",
    pb.IMPOSSIBLE_FIELD: "a field of the payload holds a code that no worker sends",
    pb.UNLISTED: "the study lists its sites, and this id is not one of them",
}

Role = Literal["worker", "relay", "operator"]


@dataclass(slots=True)
class Signals:
    """Signals of one length that answer one plan."""

    plan: int  # its fingerprint
    bits: int
    ids: list[bytes]
    payloads: bytes  # end to end

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def width(self) -> int:
        return payload_bytes(self.bits)

    @property
    def table(self) -> Payloads:
        return np.frombuffer(self.payloads, np.uint8).reshape(len(self), self.width)

    def request(self) -> pb.SubmitBatchRequest:
        return pb.SubmitBatchRequest(
            plan=self.plan, bits=self.bits, workers=join_ids(self.ids), payloads=self.payloads
        )

    def to_bytes(self) -> bytes:
        return self.request().SerializeToString()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Signals":
        request = pb.SubmitBatchRequest.FromString(data)
        return cls(request.plan, request.bits, split_ids(request.workers), request.payloads)

    def select(self, chosen: Bools) -> "Signals":
        if chosen.all():
            return self
        ids = list(compress(self.ids, chosen.tolist()))
        return Signals(self.plan, self.bits, ids, self.table[chosen].tobytes())


def payload_bytes(bits: int) -> int:
    return -(-bits // 8)


def join_ids(ids: Iterable[bytes]) -> bytes:
    return b"\0".join([*ids, b""])


def split_ids(joined: bytes) -> list[bytes]:
    return joined.split(b"\0")[:-1]


def is_valid_id(worker: bytes) -> bool:
    is_utf8 = worker.decode(errors="ignore").encode() == worker
    return is_utf8 and 1 <= len(worker) <= limits.MAX_ID_BYTES and 0 not in worker


def valid_ids(ids: Sequence[bytes]) -> Bools:
    """`is_valid_id` of each, at a tenth of the cost where they are plain ASCII."""
    joined = b"".join(ids)
    if not joined.isascii() or 0 in joined:
        return np.fromiter(map(is_valid_id, ids), bool, len(ids))
    lengths = np.fromiter(map(len, ids), np.int64, len(ids))
    return (lengths >= 1) & (lengths <= limits.MAX_ID_BYTES)


def checked_id(worker: str | bytes) -> bytes:
    encoded = worker.encode(errors="surrogatepass") if isinstance(worker, str) else worker
    if not is_valid_id(encoded):
        raise InputError(f"bad id {encoded[:80].decode(errors='replace')!r}: {EXPLANATIONS[pb.BAD_ID]}")
    return encoded


def token_claim(role: Role, worker: bytes = b"") -> str:
    """The public part of a token. A token is this, a dot, and its signature."""
    return f"{role}.{urlsafe_b64encode(worker).rstrip(b'=').decode()}"
