"""Signals that travel as files or radio frames, and the gateway that passes them on in batches."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path

from fedshot import limits
from fedshot.errors import InputError
from fedshot.methods import build_estimator
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import Signals, is_valid_id
from fedshot.system.address import DEFAULT_ADDRESS
from fedshot.system.files import read_at_most
from fedshot.system.progress import Advance, ignore_progress
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker.client import Client
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.receipt import Receipt, Refused
from fedshot_worker.single import Malformed, Signal

# Well inside the aggregator's limits, so that a batch crosses a thin link before its deadline.
BATCH_SIGNALS = 1 << 14
BATCH_BYTES = 1 << 20
LONGEST_LINE = limits.MAX_BITS // 4 + 1024


def batch_size(width: int) -> int:
    return max(1, min(BATCH_SIGNALS, BATCH_BYTES // max(1, width)))


def read_signal_files(paths: Iterable[str | Path]) -> Iterator[Signal | Refused]:
    """A folder stands for the files in it, but for hidden ones."""
    for path in map(Path, paths):
        files = sorted(file for file in path.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]
        for file in files:
            try:
                yield Signal.from_bytes(read_at_most(file, limits.MAX_BITS // 8 + 1024))
            except InputError as error:
                yield _unreadable(str(file), error)


def read_frames(lines: Iterable[bytes], plan: Plan, first_line: int = 1) -> Iterator[Signal | Refused]:
    """From lines of an id, a comma and a payload in hexadecimal. A frame does not name its plan.

    As in a table, padding is no part of an id. Under another id, a signal is decoded with the wrong noise.
    """
    bits = build_estimator(plan).layout.bits
    for number, line in enumerate(lines, first_line):
        if line.strip():
            try:
                worker, digits = line.removeprefix(BOM_UTF8).decode().rsplit(",", 1)
                yield Signal.from_frame(plan.fingerprint, worker.strip(), bytes.fromhex(digits), bits)
            except Malformed as error:
                yield _unreadable(f"line {number}", error)
            except ValueError:
                yield _unreadable(f"line {number}", InputError("not an id, a comma and hexadecimal digits"))


def relay(
    signals: Iterable[Signal | Refused],
    server: Endpoint | str = DEFAULT_ADDRESS,
    *,
    advance: Advance = ignore_progress,
) -> Receipt:
    """Send signals in batches. A bad one is reported in the receipt, and costs the others nothing."""
    with Client(server) as client:
        return _send_batches(client, signals, advance)


def relay_frames(
    file: BufferedIOBase,
    plan: Plan,
    server: Endpoint | str = DEFAULT_ADDRESS,
    *,
    advance: Advance = ignore_progress,
) -> Receipt:
    """`relay` the lines of `read_frames` as they arrive, so that none waits in a pipe for a batch to fill."""
    receipt, unfinished, number = Receipt(), b"", 1
    with Client(server) as client:
        while True:
            arrived = file.read1(BATCH_BYTES)
            *lines, unfinished = (unfinished + (arrived or b"\n")).split(b"\n")
            unfinished = unfinished[:LONGEST_LINE]  # it will be refused whatever follows
            receipt += _send_batches(client, read_frames(lines, plan, number), advance)
            number += len(lines)
            if not arrived:
                return receipt


def _send_batches(client: Client, signals: Iterable[Signal | Refused], advance: Advance) -> Receipt:
    receipt = Receipt()
    pending: dict[tuple[int, int], tuple[list[bytes], list[bytes]]] = {}  # ids and frames, by plan and bits

    def flush(key: tuple[int, int]) -> None:
        ids, frames = pending.pop(key)
        batch = Signals(*key, ids, b"".join(frames))
        receipt.add(batch, *client.submit_batch(batch))
        advance(len(batch))

    for signal in signals:
        if isinstance(signal, Refused):
            receipt.refuse(signal)
        elif not is_valid_id(worker := signal.worker.encode(errors="surrogatepass")):
            receipt.refuse_worker(worker, pb.BAD_ID)
        elif len(signal.payload) > limits.MAX_BITS:
            receipt.refuse_worker(worker, pb.WRONG_LENGTH)
        else:
            key = (signal.plan, len(signal.payload))
            ids, frames = pending.setdefault(key, ([], []))
            ids.append(worker)
            frames.append(signal.frame)
            if len(ids) >= batch_size(len(frames[0])):
                flush(key)
    for key in list(pending):
        flush(key)
    return receipt


def _unreadable(source: str, error: InputError) -> Refused:
    return Refused(source, error.outcome if isinstance(error, Malformed) else "UNREADABLE", str(error))
