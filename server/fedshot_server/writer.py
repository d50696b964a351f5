"""The one thread that uses the ledger, and the queue in front of it. Many calls share each commit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from fedshot import limits
from fedshot.errors import FedshotError
from fedshot.protocol.wire import Signals
from fedshot_server.ledger import Ledger
from fedshot_server.monitor import Monitor
from fedshot_server.screening import Outcomes

T = TypeVar("T")

# A commit costs as much as several calls, so it waits for as long as calls keep coming, within a limit.
GATHER_SECONDS = 0.003
GATHER_ROUNDS = 10
TICK_SECONDS = 0.1  # how soon a deadline, a quiet wave or another replica's work is noticed
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.5, 15.0  # each try may decode a whole result
ID_OVERHEAD = 48  # bytes of memory that an id takes in the queue


class Overloaded(FedshotError):
    """The queue is full."""


Answer = asyncio.Future[int | Exception]


class Queue:
    """The calls that one commit will answer. A failure is a future's result, as its caller may be gone."""

    def __init__(self) -> None:
        self.singles: dict[tuple[int, int], list[tuple[bytes, bytes, Answer]]] = {}  # by plan and bits
        self.batches: list[tuple[Signals, asyncio.Future[bytes | Exception]]] = []
        self.calls = 0
        self.bytes = 0

    def signals(self) -> list[Signals]:
        gathered = [
            Signals(plan, bits, [call[0] for call in calls], b"".join([call[1] for call in calls]))
            for (plan, bits), calls in self.singles.items()
        ]
        return gathered + [signals for signals, _ in self.batches]

    def answer(self, outcomes: list[Outcomes]) -> None:
        for calls, own in zip(self.singles.values(), outcomes, strict=False):
            for (_, _, future), outcome in zip(calls, own.tolist(), strict=True):
                _resolve(future, outcome)
        for (_, batch_future), own in zip(self.batches, outcomes[len(self.singles) :], strict=True):
            _resolve(batch_future, own.tobytes())

    def fail(self, error: Exception) -> None:
        for calls in self.singles.values():
            for _, _, future in calls:
                _resolve(future, error)
        for _, batch_future in self.batches:
            _resolve(batch_future, error)


class Writer:
    """Handlers only queue signals and wait, so one that is cancelled leaves nothing half done."""

    def __init__(self, ledger: Ledger, monitor: Monitor) -> None:
        self.ledger = ledger
        self.news = asyncio.Event()  # set, and replaced, when a plan is added or the stage changes
        self.idle = asyncio.Event()  # clear from a commit that makes work due until that is done
        self._monitor = monitor
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._queue = Queue()
        self._arrived = asyncio.Event()
        self._work_is_due = asyncio.Event()
        self._tasks = [asyncio.create_task(self._commit_forever()), asyncio.create_task(self._work_forever())]

    def add(self, plan: int, bits: int, worker: bytes, payload: bytes) -> Answer:
        self._reserve(len(worker) + len(payload))
        future: Answer = self._loop.create_future()
        self._queue.singles.setdefault((plan, bits), []).append((worker, payload, future))
        return future

    def add_batch(self, signals: Signals, size: int) -> asyncio.Future[bytes | Exception]:
        self._reserve(size + ID_OVERHEAD * len(signals))
        future: asyncio.Future[bytes | Exception] = self._loop.create_future()
        self._queue.batches.append((signals, future))
        return future

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Run a function that uses the ledger."""
        return await self._loop.run_in_executor(self._thread, function, *arguments)

    def announce(self) -> None:
        self.news.set()
        self.news = asyncio.Event()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.to_thread(self._thread.shutdown)

    def _reserve(self, size: int) -> None:
        queue = self._queue
        if queue.calls >= limits.MAX_QUEUED_CALLS or queue.bytes + size > limits.MAX_QUEUED_BYTES:
            raise Overloaded("the aggregator is overloaded")
        queue.calls += 1
        queue.bytes += size
        self._arrived.set()

    async def _commit_forever(self) -> None:
        while True:
            await self._arrived.wait()
            for _ in range(GATHER_ROUNDS):
                if self._queue.batches or not self._arrived.is_set():
                    break
                self._arrived.clear()
                await asyncio.sleep(GATHER_SECONDS)
            self._arrived.clear()
            queue, self._queue = self._queue, Queue()
            try:
                outcomes, has_work = await self.call(self._commit, queue)
            except Exception as error:
                self._monitor.failed("commit", error)
                queue.fail(error)
                continue
            queue.answer(outcomes)
            self._monitor.succeeded("commit")
            if has_work:
                self.idle.clear()
                self._work_is_due.set()

    def _commit(self, queue: Queue) -> tuple[list[Outcomes], bool]:
        with self._monitor.commit_seconds.time():
            outcomes = self.ledger.record(queue.signals())
        self._monitor.count(outcomes)
        return outcomes, self.ledger.has_work()

    async def _work_forever(self) -> None:
        seen, pause = (self.ledger.latest.wave, self.ledger.head.stage), FIRST_RETRY_SECONDS
        while True:
            self._work_is_due.clear()
            try:
                worked = await self.call(self.ledger.work)
            except Exception as error:
                self._monitor.failed("upkeep", error)
                self.idle.set()
                await asyncio.sleep(pause)
                pause = min(2 * pause, LAST_RETRY_SECONDS)
                continue
            pause = FIRST_RETRY_SECONDS
            self._monitor.succeeded("upkeep")
            self._monitor.log_progress()
            if seen != (now := (self.ledger.latest.wave, self.ledger.head.stage)):
                seen = now
                self.announce()
            if not worked:
                self.idle.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._work_is_due.wait(), TICK_SECONDS)


def _resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.cancelled():
        future.set_result(value)
