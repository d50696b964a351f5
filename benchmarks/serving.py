"""The service, with each store, beside a no-op gRPC handler, a raw append and Flower."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pytest

from deployment.wire import measure
from fedshot.api import plan_study
from fedshot.methods import METHOD_NAMES, build_estimator
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.steps import encode_rows
from fedshot.protocol.wire import Signals, join_ids
from fedshot.study.draft import draft_study
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker import Client
from fedshot_worker.single import within_budget
from fitting import FLEET, glm_script, with_each_method
from harness import FEDSHOT, Postgres
from made_up import rows_of
from measuring import (
    Case,
    Cost,
    at_least,
    at_most,
    command,
    costs_from,
    median,
    megabytes,
    remark,
    row,
    tenfold,
)

FLOWER_PYTHON = Path(os.environ.get("FLOWER", "build/flower")) / "bin" / "python"
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
MILLION = 10**6
BATCH_SIGNALS = 1 << 14
RELAYED = [Case("logistic", 10, 100, 3), Case("poisson", 5000, None, 10), Case("logistic", 20_000, 1, 100)]
ONE_CALL = """
import sys, bitarray, grpc, numpy
from fedshot.v1 import fedshot_pb2 as pb, fedshot_pb2_grpc as stubs
stubs.AggregatorStub(grpc.insecure_channel(sys.argv[1])).GetPlan(pb.GetPlanRequest())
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
    rows = rows_of(np.column_stack([np.ones(count), columns["x"]]), columns["y"], np.ones(count, np.int64))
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


def aggregator(folder, state):
    return server(*FEDSHOT, "serve", folder / "plan.json", "--state", state, "--listen", "127.0.0.1:0")


def no_op_handler():
    return server(sys.executable, Path(__file__).with_name("no_op.py"))


def so_far(process):
    return Cost(sum(process.cpu_times()[:2]), megabytes(process.pid))


def since(before, process):
    now = so_far(process)
    return Cost(now.seconds - before.seconds, now.megabytes)


def with_each_store(part):
    """Runs part(folder, store, new_state) for SQLite, and for PostgreSQL where that is installed."""

    def both(folder):
        numbers = count()
        yield from part(folder, "SQLite", lambda: folder / f"{next(numbers)}.db")
        try:
            postgres = Postgres()
        except pytest.skip.Exception as reason:
            yield remark(f"{part.__name__}, PostgreSQL", f"skipped: {reason}")
            return
        postgres.start()
        try:
            yield from part(folder, "PostgreSQL", postgres.new_database)
        finally:
            postgres.remove()

    return both


@with_each_store
def submit(folder, store, new_state, calls=3_000, rounds=5):
    plan, costs = write_plan(folder, MILLION), []
    with aggregator(folder, new_state()) as real, no_op_handler() as no_op:
        for seed in range(rounds):
            signals = within_budget(random_signals(plan, calls, seed), plan.bits)
            for process, address in (real, no_op):
                with Client(address) as client:
                    before = so_far(process)
                    assert set(client.submit_each(signals)[0]) == {pb.COUNTED}
                    costs.append(since(before, process).each(calls))
    ours, theirs, limit = median(costs[::2]), median(costs[1::2]), 1.2 if store == "SQLite" else None
    yield row(f"Aggregator, one `Submit`: {store}", ours, "no-op handler", theirs, limit=limit)


@with_each_store
def batch(folder, store, new_state):
    plan, state, judged = write_plan(folder, 2 * MILLION), new_state(), store == "SQLite"
    stored, fresh = (
        [random_signals(plan, BATCH_SIGNALS, seed) for seed in range(first, first + 62)] for first in (0, 100)
    )
    total = 62 * BATCH_SIGNALS
    with aggregator(folder, state) as (process, address), Client(address) as client:
        empty_start = so_far(process)
        for signals in stored:
            client.submit_batch(signals)

    started = time.perf_counter()
    with aggregator(folder, state) as (process, address), Client(address) as client:
        assert client.status().workers == total
        wall = time.perf_counter() - started
        client.result()
        restart = so_far(process)
        targets = [at_most(wall, 5, "s to serve"), at_most(restart.megabytes, 400, "MB")] * judged
        work = f"Restart after kill -9 with 10⁶ signals, to a result: {store}"
        yield row(work, restart, "empty start", empty_start, *targets)

        started = time.perf_counter()
        for signals in fresh:
            client.submit_batch(signals)
        assert client.result().workers == 2 * total
        rate, used = total / (time.perf_counter() - started), since(restart, process)
        raw = Cost(raw_append(folder / f"{store}.raw", stored, fresh), 0)
        target = at_least(rate, 300_000, "a second") if judged else f"{rate:,.0f} a second"
        work = f"Aggregator, a signal of `SubmitBatch` after 10⁶: {store}"
        yield row(work, used.each(total), "raw append", raw.each(total), target)

        one_call = command(sys.executable, "-c", ONE_CALL, address)
        cost = command(*FEDSHOT, "result", "--server", address)
        yield row(f"`result`, 2·10⁶ signals: {store}", cost, "one bare call", one_call)
    cost = command(*FEDSHOT, "result", "--state", state)
    yield row(f"`result --state`, 2·10⁶ signals: {store}", cost, "empty start", empty_start)


def raw_append(path, stored, fresh):
    """CPU seconds to add ids to a set and commit blobs, with no transport, check or tally."""
    seen = {worker for signals in stored for worker in signals.ids}
    blobs = [(join_ids(signals.ids), signals.payloads) for signals in fresh]
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (a, b)")
        before = time.process_time()
        for ids, payloads in blobs:
            seen.update(ids.split(b"\0"))
            database.execute("INSERT INTO t VALUES (?, ?)", (ids, payloads))
        return time.process_time() - before


def send(folder, rounds=3):
    (folder / "row.csv").write_text("x,y\n0.25,0.5\n")
    for method in METHOD_NAMES:
        plan = plan_study(draft_study(table(10_000), "y ~ x", method=method))
        (folder / "plan.json").write_bytes(plan.data)
        # The first in turn, whom `waves` does not keep waiting.
        ids = np.argsort(plan.noise(worker_keys([b"%d" % i for i in range(10**5)])).turns())[:rounds]
        ours, theirs = [], []
        with aggregator(folder, folder / f"{method}.db") as (_, address):
            for worker in ids:
                ours.append(
                    command(*FEDSHOT, "send", folder / "row.csv", "--server", address, "--id", worker)
                )
                theirs.append(command(sys.executable, "-c", ONE_CALL, address))
        cost = median(ours)
        targets = at_most(cost.seconds, 0.5, "s"), at_most(cost.megabytes, 80, "MB")
        yield row(f"`send`, one row: {method}", cost, "one bare call", median(theirs), *targets)


def beside_flower(folder, sites=5, rows=1000):
    """The same job for both: the mean of the sites' own fits."""
    work, path = f"{sites} sites of {rows:,} rows, average", folder / "site.csv"
    if not FLOWER_PYTHON.exists():
        yield remark(work, "skipped: Flower is not installed (`make flower`)")
        return
    if subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode:
        yield remark(work, "skipped: Flower needs a network namespace, and none can be made")
        return
    pyarrow.csv.write_csv(pa.table(table(rows)), path)
    script = Path(__file__).with_name("flower_round.py")
    their_server, *theirs = costs_from(*LOOPBACK_ONLY, FLOWER_PYTHON, script, "round", sites, path)

    study = draft_study(path, "y ~ x", method="average", workers=sites, mean_rows=rows)
    (folder / "plan.json").write_bytes(plan_study(study).data)
    with aggregator(folder, folder / "state.db") as (process, address), Client(address) as client:
        ours = [command(*FEDSHOT, "send", path, "--server", address, "--id", site) for site in range(sites)]
        assert client.result().workers == sites
        our_server = so_far(process)
    yield row(f"`send`: one of {work}", median(ours), "Flower client", median(theirs))
    yield row(f"`serve` and every `send`: {work}", sum(ours, our_server), "Flower", sum(theirs, their_server))


def wire_bytes(folder):
    _, message, uplink, _ = measure(folder / "alone", False)
    relayed = measure(folder / "relay", False, 1000, relay=True)[2]
    targets = (
        at_most(message, 32, "B message"),
        at_most(uplink, 350, "B up"),
        at_most(relayed, 20, "B relayed"),
    )
    yield remark("Bytes of one worker, d = 2", *targets)


def whole_study(folder, case, state, *options):
    """The cost of `fleet`, and of the aggregator from its start to the frozen result."""
    rows = case.table()
    rows.to_parquet(folder / "rows.parquet")
    (folder / "plan.json").write_bytes(plan_study(draft_study(rows, case.formula, **case.keys)).data)
    with aggregator(folder, state) as (process, address), Client(address) as client:
        outbox = folder / os.urandom(4).hex()
        fleet = command(
            *FEDSHOT, "fleet", folder / "rows.parquet", "--server", address, "--outbox", outbox, *options
        )
        client.close_study(force=True)
        assert client.result().workers == case.m
        return fleet + so_far(process)


@with_each_store
def fleets(folder, store, new_state):
    """Each with its own Submit, beside both ends of as many no-op calls; and in batches, beside the GLM."""
    small, everything = replace(FLEET, m=5000), store == "SQLite"
    plan = write_plan(folder, MILLION)
    signals = within_budget(random_signals(plan, small.m, 0), plan.bits)
    with no_op_handler() as (process, address), Client(address) as client:
        started = time.process_time()
        client.submit_each(signals)
        calls = Cost(time.process_time() - started, 0) + so_far(process)
    for case in with_each_method(small) if everything else [small]:
        yield row(
            f"`serve`, `fleet`: {case}, {store}", whole_study(folder, case, new_state()), "no-op calls", calls
        )

    for cases in [with_each_method(FLEET), *([case] for case in RELAYED)] if everything else [[FLEET]]:
        costs = [whole_study(folder, case, new_state(), "--relay") for case in cases]
        yardstick = glm_script(folder / "rows.parquet", cases[0])
        for case, cost in zip(cases, costs, strict=True):
            yield row(f"`serve`, `fleet --relay`: {case}, {store}", cost, "GLM script", yardstick)


def scale(folder):
    cases = [Case("linear", m, 1, 2, "mre-c") for m in (MILLION, 10 * MILLION)]
    costs = [whole_study(folder, case, folder / f"{case.m}.db", "--relay") for case in cases]
    yield tenfold(f"`serve`, `fleet --relay`: {cases[1]}, SQLite", *costs)
