"""The cost of the service, each figure beside a yardstick from the same run. For Linux.

python benchmarks/service.py [submit] [batch] [send] [scale]; all but `scale` by default.
"""

import os
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import uvloop

from fedshot.api import plan_study
from fedshot.draft import draft_study
from fedshot.estimators import build_estimator
from fedshot.noise import worker_keys
from fedshot.rows import Rows
from fedshot.signals import encode_rows
from fedshot.v1 import fedshot_pb2 as pb
from fedshot.v1 import fedshot_pb2_grpc as stubs
from fedshot.wire import Signals, join_ids
from fedshot_server.aggregator import SERVER_OPTIONS
from fedshot_worker import Client
from fedshot_worker.relays import BATCH_SIGNALS
from fedshot_worker.single import within_budget

FEDSHOT = [sys.executable, "-m", "fedshot_cli"]
MILLION = 10**6
ONE_CALL = """
import sys, bitarray, grpc, numpy
from fedshot.v1 import fedshot_pb2 as pb, fedshot_pb2_grpc as stubs
stubs.AggregatorStub(grpc.insecure_channel(sys.argv[1])).GetPlan(pb.GetPlanRequest())
"""
# A child's peak memory starts at its parent's, so commands are measured from a small process.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, rows)
    return {"x": x, "y": np.clip(0.5 + 0.3 * x + rng.uniform(-0.5, 0.5, rows), -0.2, 1.2)}


def write_plan(folder, workers):
    """MRE-C with d = 2 and B = 2·log₂ m at a million workers."""
    plan = plan_study(draft_study(table(10_000), "y ~ x", method="mre-c", bits=40, workers=workers))
    (folder / "plan.json").write_bytes(plan.data)
    return plan


def random_signals(plan, count, seed):
    """Under random 8-byte ids, the worst case for an index."""
    columns, estimator = table(count, seed), build_estimator(plan)
    ids = np.random.default_rng(seed).integers(48, 123, (count, 8), np.uint8).view("S8")[:, 0]
    rows = Rows(np.column_stack([np.ones(count), columns["x"]]), columns["y"], np.ones(count, np.int64))
    payloads = encode_rows(estimator, rows, worker_keys(ids))
    return Signals(plan.fingerprint, estimator.layout.bits, ids.tolist(), payloads.tobytes())


@contextmanager
def server(*command):
    """Yields the process and its address, once it serves."""
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stderr.readline().split("address=")[1].split()[0]
        finally:
            process.kill()


def aggregator(folder):
    return server(*FEDSHOT, "serve", folder / "plan.json", "--listen", "127.0.0.1:0")


def cpu(process):
    return sum(process.cpu_times()[:2])


def peak_megabytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measured(*command):
    """CPU seconds and peak megabytes."""
    return tuple(map(float, subprocess.check_output([sys.executable, "-c", MEASURE, *command]).split()))


async def serve_no_op():
    class NoOp(stubs.AggregatorServicer):
        async def Submit(self, request, context):
            return pb.SubmitResponse(outcome=pb.COUNTED)

    no_op = grpc.aio.server(options=list(SERVER_OPTIONS.items()))
    stubs.add_AggregatorServicer_to_server(NoOp(), no_op)
    port = no_op.add_insecure_port("127.0.0.1:0")
    await no_op.start()
    print(f"address=127.0.0.1:{port}", file=sys.stderr)
    await no_op.wait_for_termination()


def submit(folder, calls=4_000, rounds=9):
    plan, costs = write_plan(folder, MILLION), []
    with aggregator(folder) as real, server(sys.executable, __file__, "no-op") as no_op:
        for seed in range(rounds):
            signals = within_budget(random_signals(plan, calls, seed), plan.bits)
            for process, address in (real, no_op):
                with Client(address) as client:
                    before = cpu(process)
                    assert set(client.submit_each(signals)[0]) == {pb.COUNTED}
                    costs.append((cpu(process) - before) / calls * 1e6)
    ours, yardstick = np.array(costs).reshape(rounds, 2).T
    print(
        f"Submit: {np.median(ours):.0f} µs of aggregator CPU a call; a no-op handler with the same options "
        f"{np.median(yardstick):.0f} µs; ratio {np.median(ours / yardstick):.2f} (target 1.2)"
    )


def batch(folder):
    plan = write_plan(folder, 2 * MILLION)
    stored, fresh = (
        [random_signals(plan, BATCH_SIGNALS, seed) for seed in range(first, first + 62)] for first in (0, 100)
    )
    count = 62 * BATCH_SIGNALS
    started = time.perf_counter()
    with aggregator(folder) as (_, address), Client(address) as client:
        empty_start = time.perf_counter() - started
        for signals in stored:
            client.submit_batch(signals)

    started = time.perf_counter()
    with aggregator(folder) as (process, address), Client(address) as client:
        assert client.status().workers == count
        restart = time.perf_counter() - started
        client.result()
        print(
            f"Restart after kill -9 with {count:,} signals: serving in {restart:.1f} s (target 5), "
            f"{restart / empty_start:.1f} times an empty start; {peak_megabytes(process):.0f} MB (target 400)"
        )
        started, before = time.perf_counter(), cpu(process)
        for signals in fresh:
            client.submit_batch(signals)
        assert client.result().workers == 2 * count
        wall, used = time.perf_counter() - started, cpu(process) - before

    raw = raw_append(folder, stored, fresh)
    print(
        f"SubmitBatch with {count:,} stored, through to a result: {count / wall:,.0f} signals/s "
        f"(target 300,000), {count / used:,.0f} a CPU second; raw blob append {count / raw:,.0f} a CPU "
        f"second; cost ratio {used / raw:.1f}"
    )


def raw_append(folder, stored, fresh):
    """CPU seconds to add ids to a set and commit blobs, with no transport, check or tally."""
    seen = {worker for signals in stored for worker in signals.ids}
    blobs = [(join_ids(signals.ids), signals.payloads) for signals in fresh]
    with closing(sqlite3.connect(folder / "raw.db", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (a, b)")
        before = time.process_time()
        for ids, payloads in blobs:
            seen.update(ids.split(b"\0"))
            database.execute("INSERT INTO t VALUES (?, ?)", (ids, payloads))
        return time.process_time() - before


def send(folder, rounds=9):
    write_plan(folder, MILLION)
    (folder / "row.csv").write_text("x,y\n0.25,0.5\n")
    ours, yardstick = [], []
    with aggregator(folder) as (_, address):
        for number in range(rounds):
            ours.append(measured(*FEDSHOT, "send", folder / "row.csv", "--server", address, f"--id={number}"))
            yardstick.append(measured(sys.executable, "-c", ONE_CALL, address))
    (seconds, megabytes), (least_seconds, least_megabytes) = (
        map(statistics.median, zip(*runs, strict=True)) for runs in (ours, yardstick)
    )
    print(
        f"send: {seconds:.2f} s of CPU (target 0.5) and {megabytes:.0f} MB (target 80); imports and one call "
        f"{least_seconds:.2f} s and {least_megabytes:.0f} MB; ratio {seconds / least_seconds:.2f}"
    )


def scale(folder):
    """`serve`, `fleet --relay`, `close` and `result`, with a million workers and with ten."""
    totals = []
    for workers in (MILLION, 10 * MILLION):
        own = folder / str(workers)
        own.mkdir()
        write_plan(own, workers)
        pq.write_table(pa.table(table(workers)), own / "rows.parquet")
        started = time.perf_counter()
        with aggregator(own) as (process, address), Client(address) as client:
            seconds, megabytes = measured(
                *FEDSHOT, "fleet", own / "rows.parquet", "--relay", "--server", address
            )
            client.close_study()
            assert client.result().workers == workers
            totals.append(seconds + cpu(process))
            print(
                f"{workers:,} workers to a result in {time.perf_counter() - started:.1f} s: "
                f"relay {seconds:.1f} CPU s, {megabytes:.0f} MB; "
                f"aggregator {cpu(process):.1f} CPU s, {peak_megabytes(process):.0f} MB"
            )
    print(f"Ten times the workers cost {totals[1] / totals[0]:.1f} times the CPU (target 12)")


if __name__ == "__main__":
    if sys.argv[1:] == ["no-op"]:
        uvloop.run(serve_no_op())
    for name in sys.argv[1:] or ["submit", "batch", "send"]:
        with TemporaryDirectory() as scratch:
            os.environ["FEDSHOT_OUTBOX"] = scratch
            {"submit": submit, "batch": batch, "send": send, "scale": scale}[name](Path(scratch))
