"""Signal files, and the gateway that passes signals on in batches."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fedshot import limits
from fedshot.errors import InputError
from fedshot.protocol.wire import Signals, is_valid_id
from fedshot.system.address import DEFAULT_ADDRESS
from fedshot.system.files import read_at_most
from fedshot.system.progress import Advance, ignore_progress
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker.batches import most_signals
from fedshot_worker.client import Client
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.receipt import Receipt, Refused
from fedshot_worker.single import Malformed, Signal


def read_signal_files(paths: Iterable[str | Path]) -> Iterator[Signal | Refused]:
    """A folder stands for the files in it, but for hidden ones."""
    for path in map(Path, paths):
        files = sorted(file for file in path.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]
        for file in files:
            try:
                yield Signal.from_bytes(read_at_most(file, limits.MAX_BITS // 8 + 1024))
            except Malformed as error:
                yield Refused(str(file), error.outcome, str(error))
            except InputError as error:
                yield Refused(str(file), "UNREADABLE", str(error))


def relay(
    signals: Iterable[Signal | Refused],
    server: Endpoint | str = DEFAULT_ADDRESS,
    *,
    advance: Advance = ignore_progress,
) -> Receipt:
    """Send signals in batches. A bad one is reported in the receipt, and costs the others nothing."""
    receipt = Receipt()
    with Client(server) as client:
        for batch in _gathered(signals):
            if isinstance(batch, Refused):
                receipt.refuse(batch)
            else:
                receipt.add(batch, *client.submit_in_batches(batch, advance))
    return receipt


def _gathered(signals: Iterable[Signal | Refused]) -> Iterator[Signals | Refused]:
    pending: dict[tuple[int, int], tuple[list[bytes], list[bytes]]] = {}  # ids and payloads, by plan and bits
    for signal in signals:
        if isinstance(signal, Refused):
            yield signal
        elif not is_valid_id(worker := signal.worker.encode(errors="surrogatepass")):
            yield Refused.worker(worker, pb.BAD_ID)
        elif len(signal.payload) > limits.MAX_BITS:
            yield Refused.worker(worker, pb.WRONG_LENGTH)
        else:
            key = (signal.plan, len(signal.payload))
            ids, payloads = pending.setdefault(key, ([], []))
            ids.append(worker)
            payloads.append(signal.packed)
            if len(ids) >= most_signals(len(payloads[0])):
                del pending[key]
                yield Signals(*key, ids, b"".join(payloads))
    for key, (ids, payloads) in pending.items():
        yield Signals(*key, ids, b"".join(payloads))
