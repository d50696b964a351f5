"""The relay of radio frames. One thread moves them from a pipe to the spool, while another sends them on."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import chain
from pathlib import Path
from queue import SimpleQueue

from fedshot.errors import FedshotError
from fedshot.protocol.plan import Plan
from fedshot.protocol.wire import Signals
from fedshot.system.address import DEFAULT_ADDRESS
from fedshot.system.progress import Advance, ignore_progress
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker.client import Client
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.frames import BinaryFile, arriving_frames
from fedshot_worker.receipt import OnRefusal, Receipt, Refused, ignore_refusal
from fedshot_worker.spool import Load, Spool

Arrivals = Iterator[tuple[Signals, list[Refused]]]


def relay_frames(
    file: BinaryFile,
    plan: Plan,
    server: Endpoint | str = DEFAULT_ADDRESS,
    *,
    outbox: str | Path | None = None,
    advance: Advance = ignore_progress,
    on_refusal: OnRefusal = ignore_refusal,
) -> Receipt:
    """Send the lines of a binary file or pipe as they arrive, after any that an earlier relay left unsent.

    A pipe cannot be read twice, so its frames wait in a spool in the folder `outbox`. While the pipe is
    open, the relay never gives up on an aggregator that cannot be reached.
    """
    spool, arrivals = Spool(outbox, plan.fingerprint), arriving_frames(file, plan)
    if not file.seekable():
        return _send_through(spool, arrivals, server, advance, on_refusal)

    receipt = (
        _send_through(spool, iter([]), server, advance, on_refusal) if spool.path.exists() else Receipt()
    )
    with Client(server) as client:
        for signals, refusals in arrivals:
            for refusal in refusals:
                receipt.refuse(refusal, on_refusal)
            receipt.add(signals, *client.submit_in_batches(signals, advance), on_refusal)
    return receipt


def _send_through(
    spool: Spool, arrivals: Arrivals, server: Endpoint | str, advance: Advance, on_refusal: OnRefusal
) -> Receipt:
    receipt, intake = Receipt(), Intake(spool, arrivals, on_refusal)
    with Client(server, keep_trying=intake.is_open) as client, intake:
        while load := intake.next_load():
            for _ in range(load.damaged):
                lost = Refused(str(spool.path), "DAMAGED", "some frames fail their checksum, and are lost")
                receipt.refuse(lost, on_refusal)
            try:
                outcomes, size = client.submit_in_batches(load.signals, advance)
            except FedshotError as error:
                raise FedshotError(f"{error}; the frames wait in {spool.path} for the next run") from None
            if pb.UNKNOWN_PLAN not in outcomes:  # else this is the wrong aggregator, and they wait for theirs
                spool.erase(load.numbers)
            receipt.add(load.signals, outcomes, size, on_refusal)
    receipt += intake.receipt
    return receipt


class Intake:
    """A thread that fills the spool, whatever becomes of the sending."""

    def __init__(self, spool: Spool, arrivals: Arrivals, on_refusal: OnRefusal) -> None:
        self.receipt = Receipt()  # of the bad lines
        self._spool, self._arrivals, self._on_refusal = spool, arrivals, on_refusal
        self._numbers: SimpleQueue[int | None] = SimpleQueue()  # of the entries to send; None ends them
        self._ended: Future[None] = Future()
        self._abandoned = False
        for number in spool.numbers():
            self._numbers.put(number)

    def __enter__(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()  # a read from a pipe cannot be interrupted

    def __exit__(self, *exception: object) -> None:
        self._abandoned = True

    def is_open(self) -> bool:
        return not self._ended.done()

    def next_load(self) -> Load | None:
        """Waits for an entry. None at the end of the input, unless that was an error, which is raised."""
        first = self._numbers.get()
        if first is None:
            return self._ended.result()
        return self._spool.read(chain([first], self._waiting()))

    def _waiting(self) -> Iterator[int]:
        while not self._numbers.empty():
            if (number := self._numbers.get()) is None:
                self._numbers.put(None)
                return
            yield number

    def _run(self) -> None:
        try:
            for signals, refusals in self._arrivals:
                if signals:
                    self._numbers.put(self._spool.add(signals))
                for refusal in refusals:
                    self.receipt.refuse(refusal, self._on_refusal)
                if self._abandoned:
                    break
            self._ended.set_result(None)
        except Exception as error:
            self._ended.set_exception(error)
        self._numbers.put(None)
