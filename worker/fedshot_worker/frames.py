"""Radio frames, as a gateway writes them: lines of an id, a comma and the frame in hexadecimal."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from io import BufferedIOBase, BufferedReader, RawIOBase

from fedshot import limits
from fedshot.methods import build_estimator
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import Signals, is_valid_id
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker.batches import BATCH_BYTES
from fedshot_worker.receipt import Refused
from fedshot_worker.single import Malformed, Signal, checked_payload

LONGEST_LINE = limits.MAX_BITS // 4 + 1024

BinaryFile = BufferedIOBase | RawIOBase


def read_frames(lines: Iterable[bytes], plan: Plan, first_line: int = 1) -> Iterator[Signal | Refused]:
    """The signal of each line, or why it has none."""
    bits = build_estimator(plan).layout.bits
    for number, line in enumerate(lines, first_line):
        if line.strip():
            try:
                worker, packed = _parse(line, plan.fingerprint, bits)
                yield Signal.from_packed(plan.fingerprint, worker.decode(), packed, bits)
            except Malformed as error:
                yield Refused(f"line {number}", error.outcome, str(error))


def arriving_frames(file: BinaryFile, plan: Plan) -> Iterator[tuple[Signals, list[Refused]]]:
    """The good and the bad lines of each read, so that none waits in a pipe for a batch to fill."""
    fingerprint, bits = plan.fingerprint, build_estimator(plan).layout.bits
    unfinished, number = b"", 0
    for arrived in _reads(file):
        *lines, unfinished = (unfinished + arrived).split(b"\n")
        unfinished = unfinished[:LONGEST_LINE]  # it will be refused whatever follows
        ids, payloads, refusals = [], [], []
        for line in lines:
            number += 1
            if line.strip():
                try:
                    worker, packed = _parse(line, fingerprint, bits)
                except Malformed as error:
                    refusals.append(Refused(f"line {number}", error.outcome, str(error)))
                else:
                    ids.append(worker)
                    payloads.append(packed)
        yield Signals(fingerprint, bits, ids, b"".join(payloads)), refusals


def _reads(file: BinaryFile) -> Iterator[bytes]:
    """Whatever has arrived, and a newline at the end."""
    if isinstance(file, BufferedReader):
        # Empty the buffer and then go round it: nobody can close a buffer in which a thread is waiting.
        yield file.read1(BATCH_BYTES)
        file = file.raw
    read = file.read1 if isinstance(file, BufferedIOBase) else file.read
    while arrived := read(BATCH_BYTES):
        yield arrived
    yield b"\n"


def _parse(line: bytes, plan: int, bits: int) -> tuple[bytes, bytes]:
    """The id and the packed payload. As in a table, padding is no part of an id."""
    try:
        text, digits = line.removeprefix(BOM_UTF8).decode().rsplit(",", 1)
        worker, frame = text.strip().encode(), bytes.fromhex(digits)
    except ValueError:
        raise Malformed("UNREADABLE", "not an id, a comma and hexadecimal digits") from None
    if not is_valid_id(worker):
        raise Malformed.of(pb.BAD_ID)
    return worker, checked_payload(plan, worker, frame, bits)
