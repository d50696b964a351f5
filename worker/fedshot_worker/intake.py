"""The half of a relay that fills its spool, whatever becomes of the sending."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import chain
from queue import SimpleQueue

from fedshot.protocol.wire import Signals
from fedshot_worker.receipt import OnRefusal, Receipt, Refused
from fedshot_worker.spool import Load, Spool

Arrivals = Iterator[tuple[Signals, list[Refused]]]  # what came at once: the good and the bad


class Intake:
    """A thread that spools what arrives, and a queue of the entries to send, those of earlier runs first."""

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
