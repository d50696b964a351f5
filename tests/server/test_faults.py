"""Kills, full disks, lost databases and crowds."""

import json
import random
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import psutil
import pytest

from calls import (
    PLAN,
    PLAN_FILE,
    as_json,
    drafted,
    make_signals,
    offline_result,
    own_channel,
    part,
    plan_file,
    refusal,
    requests_of,
    stub_of,
    table,
)
from fedshot import limits
from fedshot.api import plan_study
from fedshot.protocol.wire import ACCEPTED, Signals
from fedshot.study.draft import draft_study
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server import aggregator as aggregator_module
from fedshot_server import tallies
from fedshot_server.ledger import Ledger
from fedshot_worker import Client, Endpoint, Fleet, send
from fedshot_worker.single import within_budget
from harness import wait_for


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=pytest.mark.slow)])
def test_kills_under_load_lose_nothing_and_count_nobody_twice(serve, state, tmp_path, kills):
    """Senders never repeat an acknowledged signal, so a lost one would be missing at the end."""
    plan = drafted(table(1000), method="mre-c", bits=64, workers=100_000)
    served, rng = serve(plan_file(tmp_path, plan), state=state), random.Random(0)
    stop, sent, progress = threading.Event(), [], [0, 0]

    def sender(index):
        with Client(Endpoint(served.address, timeout=120)) as client:
            while not stop.is_set():
                ids = [f"{index}-{progress[index]}-{number}".encode() for number in range(100)]
                signals = make_signals(plan, ids, seed=progress[index])
                outcomes, _ = (
                    client.submit_batch(signals) if index else client.submit_each(within_budget(signals, 64))
                )
                assert set(outcomes) <= set(ACCEPTED)
                sent.append(signals)
                progress[index] += 1

    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(sender, index) for index in range(2)]
        try:
            for _ in range(kills):
                acknowledged = len(sent)
                wait_for(lambda before=acknowledged: len(sent) > before + 2)
                time.sleep(rng.uniform(0, 0.2))
                served.kill()
                served.start()
        finally:
            stop.set()
        for finished in senders:
            finished.result()
    assert min(progress) > 0

    everything = Signals(
        plan.fingerprint,
        sent[0].bits,
        [worker for s in sent for worker in s.ids],
        b"".join(s.payloads for s in sent),
    )
    with Client(served.address) as client:
        assert client.status().workers == len(everything)
        for signals in sent[:: len(sent) // 50 + 1]:
            assert set(client.submit_batch(signals)[0]) == {pb.ALREADY_COUNTED}
        assert as_json(client.result()) == offline_result(plan, everything)


@pytest.mark.slow
def test_kills_during_corrections_leave_each_worker_its_latest_signal(serve, state, found_in_files, tmp_path):
    plan = drafted(table(100), method="average", bits=96)
    served, rng, stop = serve(plan_file(tmp_path, plan), state=state), random.Random(0), threading.Event()
    first, second = make_signals(plan, 20_000), make_signals(plan, 20_000, seed=1)
    corrected = []

    def correct():
        with Client(Endpoint(served.address, timeout=120)) as client:
            client.submit_batch(first)
            for number in takewhile(lambda _: not stop.is_set(), range(20_000)):
                client.withdraw(f"w{number}")
                assert client.submit_batch(part(first, number, number + 1))[0][0] == pb.CONFLICT
                assert client.submit_batch(part(second, number, number + 1))[0][0] in ACCEPTED
                corrected.append(number)

    with ThreadPoolExecutor() as pool:
        correcting = pool.submit(correct)
        try:
            for _ in range(15):
                done = len(corrected)
                wait_for(lambda before=done: len(corrected) > before or correcting.done())
                time.sleep(rng.uniform(0, 0.1))
                served.kill()
                served.start()
        finally:
            stop.set()
        correcting.result()
    payloads = part(second, 0, len(corrected)).payloads + part(first, len(corrected), 20_000).payloads
    with Client(served.address) as client:
        assert as_json(client.result()) == offline_result(plan, replace(first, payloads=payloads))
    assert found_in_files(first.table[corrected]) == 0


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_a_full_disk_gives_a_retryable_error_and_no_false_acknowledgement(serve):
    served, signals = serve(PLAN_FILE), make_signals(PLAN, 200)
    process, stub = psutil.Process(served.process.pid), stub_of(served.address)
    process.rlimit(psutil.RLIMIT_FSIZE, (200_000, psutil.RLIM_INFINITY))  # writes past this size fail
    calls = []
    for request in requests_of(part(signals, 0, 50)):
        calls.append(stub.Submit.future(request).code().name)
    stored = calls.count("OK")
    assert 0 < stored < 50
    assert set(calls) == {"OK", "UNAVAILABLE"}
    assert served.log.count("commit failed") == 1

    process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
    assert stub.Submit(requests_of(signals)[199]).outcome == pb.COUNTED
    served.kill()
    with Client(served.start().address) as client:
        outcomes = client.submit_batch(signals)[0]
        assert [outcome == pb.ALREADY_COUNTED for outcome in outcomes[:50]] == [
            call == "OK" for call in calls
        ]
        assert as_json(client.result()) == offline_result(PLAN, signals)


def test_a_lost_database_gives_a_retryable_error_until_it_is_back(aggregator, postgres):
    address = aggregator(state=postgres.new_database()).address
    first, second = requests_of(make_signals(PLAN, 2))
    stub = stub_of(address)
    stub.Submit(first)
    with Client(address) as client, ThreadPoolExecutor() as pool:
        postgres.crash()
        try:
            assert refusal(stub.Submit, second)[0] == "UNAVAILABLE"
            waiting = pool.submit(send, table(4), "patient", address)
            wait_for(lambda: not client.is_healthy())
        finally:
            postgres.start()
        assert waiting.result().counted == 1
        assert (stub.Submit(first).outcome, stub.Submit(second).outcome) == (pb.ALREADY_COUNTED, pb.COUNTED)
        wait_for(client.is_healthy)


def test_a_thousand_workers_connect_in_the_same_instant(serve):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    address = serve(PLAN_FILE).address
    with ExitStack() as channels:
        calls = [
            channels.enter_context(own_channel(address))
            .unary_unary("/fedshot.v1.Aggregator/Submit")
            .future(request.SerializeToString(), timeout=120, wait_for_ready=True)
            for request in requests_of(make_signals(PLAN, 1000))
        ]
        assert {call.code().name for call in calls} == {"OK"}
    assert stub_of(address).GetStatus(pb.GetStatusRequest()).workers == 1000


def test_thousands_of_pending_calls_all_get_in(serve):
    served = serve(PLAN_FILE)
    stub, process = stub_of(served.address), psutil.Process(served.process.pid)
    stub.GetStatus(pb.GetStatusRequest())
    process.suspend()
    calls = [stub.Submit.future(request) for request in requests_of(make_signals(PLAN, 4000))]
    process.resume()
    assert {call.code().name for call in calls} == {"OK"}


def test_stalled_and_idle_clients_block_nobody_and_are_evicted(aggregator, monkeypatch):
    for name in ("max_connection_age_ms", "max_connection_age_grace_ms", "server_handshake_timeout_ms"):
        monkeypatch.setitem(aggregator_module.SERVER_OPTIONS, f"grpc.{name}", 1000)
    address, release = aggregator().address, threading.Event()

    def never():
        release.wait(60)
        yield from ()

    with (
        own_channel(address) as channel,
        socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as idle,
    ):
        stalled = [channel.stream_unary("/fedshot.v1.Aggregator/Submit").future(never()) for _ in range(32)]
        assert send(table(4), "a", address).counted == 1
        wait_for(lambda: all(call.done() for call in stalled), 30)
        release.set()
        idle.settimeout(30)
        wait_for(lambda: not idle.recv(1000))


def test_overload_is_retryable_and_a_call_that_timed_out_counts_once(aggregator, monkeypatch):
    release, record = threading.Event(), Ledger.record
    monkeypatch.setattr(limits, "MAX_QUEUED_CALLS", 10)
    monkeypatch.setattr(Ledger, "record", lambda *arguments: release.wait(60) and record(*arguments))
    address = aggregator().address
    stub, requests = stub_of(address), requests_of(make_signals(PLAN, 50))
    statuses = [call.code().name for call in [stub.Submit.future(request, timeout=1) for request in requests]]
    release.set()
    assert set(statuses) == {"DEADLINE_EXCEEDED", "UNAVAILABLE"}
    with Client(address) as client:
        outcomes, _ = client.submit_each(within_budget(make_signals(PLAN, 50), 27))
        assert set(outcomes) == set(ACCEPTED)
        assert client.status().workers == 50


def test_callers_that_give_up_start_no_second_decode(aggregator, monkeypatch):
    release, started, decode = threading.Event(), [], tallies.decode_result

    def slow_decode(waves):
        started.append(sum(wave.workers for wave in waves))
        release.wait(60)
        return decode(waves)

    monkeypatch.setattr(tallies, "decode_result", slow_decode)
    stub = stub_of(aggregator().address)
    for number, request in enumerate(requests_of(make_signals(PLAN, 15))):
        stub.Submit(request)
        call = (
            stub.Close.future(pb.CloseRequest())
            if number % 2
            else stub.GetResult.future(pb.GetResultRequest())
        )
        wait_for(lambda: started)
        stub.GetStatus(pb.GetStatusRequest())
        call.cancel()
    assert started == [1]
    stub.GetStatus(pb.GetStatusRequest())
    release.set()
    for _ in range(2):
        assert json.loads(stub.GetResult(pb.GetResultRequest()).result)["workers"] == 15
    assert started == [1, 15]


@pytest.mark.slow
def test_memory_stays_flat_while_callers_give_up_on_a_large_result(serve, tmp_path):
    rng = np.random.default_rng(0)
    columns = {f"x{number}": rng.standard_normal(3000) for number in range(127)}
    formula = f"y ~ {' + '.join(columns)}"
    columns["y"] = columns["x0"] + rng.standard_normal(3000)
    served = serve(plan_file(tmp_path, plan_study(draft_study(columns, formula, method="surrogate"))))
    Fleet(columns, served.address).send(relay=True)
    stub = stub_of(served.address)

    def peak_megabytes():
        stub.GetResult(pb.GetResultRequest())
        status = Path(f"/proc/{served.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    before = peak_megabytes()
    for number in range(15):
        send({name: values[:1] for name, values in columns.items()}, f"late-{number}", served.address)
        stub.GetResult.future(pb.GetResultRequest(), timeout=0.1).exception()
    after = peak_megabytes()
    print(f"{before:.0f} MB, and then {after:.0f} MB")
    assert after < 1.5 * before


@pytest.mark.slow
def test_memory_stays_flat_while_clients_cancel_calls(serve):
    served = serve(PLAN_FILE)
    stub, process = stub_of(served.address), psutil.Process(served.process.pid)
    requests = requests_of(make_signals(PLAN, 500))

    def megabytes_after_cancelling(calls):
        for _ in range(calls // len(requests)):
            for call in [stub.Submit.future(request) for request in requests]:
                call.cancel()
            stub.GetStatus(pb.GetStatusRequest())
        return process.memory_info().rss / 2**20

    before = megabytes_after_cancelling(20_000)
    assert megabytes_after_cancelling(100_000) - before < 20
    assert stub.GetStatus(pb.GetStatusRequest()).workers <= 500
    assert len(served.log.splitlines()) == 1
