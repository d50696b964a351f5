"""Where tasks run: in this process, on this machine's cores, or on a Dask cluster."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from fedshot.errors import FedshotError
from fedshot.system.children import follow_parent, possible_processes

T = TypeVar("T")
CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Pool:
    """A way to start tasks, and how many run at once. The default runs them here."""

    submit: Callable[[Callable[[], Any]], Any] | None = None  # gives a future, Python's or Dask's
    size: int = 1
    local: bool = True  # on this machine

    def run(self, tasks: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Results in order. Few are pending at a time, since each may be a large tally."""
        if self.submit is None:
            yield from (task() for task in tasks)
            return
        pending: deque[Future[T]] = deque()
        for task in tasks:
            pending.append(self.submit(task))
            if len(pending) > self.size + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


HERE = Pool()


@contextmanager
def open_pool(processes: int | None = None, scheduler: str | None = None) -> Iterator[Pool]:
    """By default a process for each core. With a scheduler's address, that Dask cluster."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = possible_processes(processes or cores)
    with threadpool_limits(1):
        if scheduler is not None:
            with _dask_pool(scheduler) as pool:
                yield pool
        elif size == 1:
            yield HERE
        else:
            executor = ProcessPoolExecutor(size, multiprocessing.get_context("spawn"), _start_process)
            try:
                yield Pool(executor.submit, size)
            except BrokenExecutor:
                raise FedshotError("a simulation process was killed, perhaps for lack of memory") from None
            finally:
                executor.shutdown(cancel_futures=True)


def _start_process() -> None:
    threadpool_limits(1)
    follow_parent()


@contextmanager
def _dask_pool(address: str) -> Iterator[Pool]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise FedshotError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise FedshotError(f"cannot reach the Dask scheduler at {address}: {error}") from None
    with client:
        threads = sum(client.nthreads().values())  # type: ignore[no-untyped-call]
        try:
            # Not client.get_executor(): its futures never finish once the scheduler is lost.
            yield Pool(partial(client.submit, pure=False), max(threads, 1), local=False)
        except (CancelledError, KilledWorker, OSError) as error:
            raise FedshotError(f"the Dask cluster at {address} failed: {error}") from None
