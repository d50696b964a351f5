"""What is remembered of withdrawn signals, so that a late retry or a rerun relay cannot bring one back."""

import hashlib
from collections.abc import Sequence

import msgspec

from fedshot.protocol.wire import Signals
from fedshot_server.state.tables import WITHDRAWALS, Tables

DIGEST_BYTES = 4  # enough to tell a new signal from the old one, and little to keep of it


class Withdrawal(msgspec.Struct, frozen=True):
    worker: bytes
    request: int  # the operator's, so that a repeated call does not take the next signal too
    digest: bytes | None  # None where the same signal may count again


def read_withdrawals(tables: Tables) -> list[Withdrawal]:
    return msgspec.json.decode(tables.record(WITHDRAWALS), type=list[Withdrawal])


def save_withdrawals(tables: Tables, withdrawals: Sequence[Withdrawal]) -> None:
    tables.save_record(WITHDRAWALS, msgspec.json.encode(withdrawals))


def digest_of(signals: Signals, position: int) -> bytes:
    payload = signals.table[position].tobytes()
    return hashlib.sha256(signals.plan.to_bytes(8) + signals.ids[position] + payload).digest()[:DIGEST_BYTES]
