"""A fleet's job, shared among processes."""

import multiprocessing
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait

import numpy as np

from fedshot.errors import FedshotError
from fedshot.system.children import follow_parent, possible_processes
from fedshot.system.progress import Advance
from fedshot_worker.changes import RowNumberTaken
from fedshot_worker.endpoint import Endpoint
from fedshot_worker.job import Job
from fedshot_worker.receipt import Receipt

PROGRESS_STEP = 100


def send_in_processes(
    whole: Job, processes: int, endpoint: Endpoint, relay: bool, advance: Advance
) -> Receipt:
    processes = possible_processes(processes)
    jobs = [whole.select(np.arange(first, len(whole.ids), processes)) for first in range(processes)]
    context = multiprocessing.get_context("spawn")  # gRPC channels do not survive a fork
    receipt = Receipt()
    stops: list[RowNumberTaken] = []  # each process finds its own, and knows what it has counted
    with ExitStack() as cleanup:
        pipes = []
        for _ in jobs:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=[theirs], daemon=True)
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            pipes.append(cleanup.enter_context(ours))
        try:
            for pipe, job in zip(pipes, jobs, strict=True):  # only now, so that they all start up at once
                pipe.send((job, endpoint, relay))
            while pipes:
                ready = wait(pipes)
                for pipe in [pipe for pipe in pipes if pipe in ready]:
                    match pipe.recv():
                        case int(steps):
                            advance(steps)
                        case Receipt() as own:
                            receipt += own
                            pipes.remove(pipe)
                        case RowNumberTaken() as stop:
                            stops.append(stop)
                            pipes.remove(pipe)
                        case error:
                            raise error
        except (EOFError, ConnectionError):
            raise FedshotError("a worker process died; run the fleet again to send the rest") from None
    if stops:
        counted = receipt.counted + sum(stop.counted for stop in stops)
        named = [worker for stop in stops for worker in stop.first_counted]
        raise RowNumberTaken(stops[0].worker, counted, named)
    return receipt


def _work(pipe: Connection) -> None:
    follow_parent()
    job, endpoint, relay = pipe.recv()
    unreported = 0

    def advance(steps: int) -> None:
        nonlocal unreported
        unreported += steps
        if unreported >= PROGRESS_STEP:
            pipe.send(unreported)
            unreported = 0

    try:
        receipt = job.send(endpoint, relay, advance)
    except (FedshotError, OSError, MemoryError) as error:
        pipe.send(error)
    else:
        pipe.send(unreported)
        pipe.send(receipt)
