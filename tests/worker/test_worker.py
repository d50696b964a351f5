"""Workers, fleets and relays: what they save, what they refuse and what they say."""

import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import numpy as np
import pytest

from calls import PLAN, Recorder, drafted, plan_file, plan_with, table
from fedshot.errors import FedshotError, InputError
from fedshot_worker import Client, Consent, Endpoint, Fleet, encode, send
from harness import error_line, free_port, run, run_json, start


@pytest.fixture(scope="module")
def private_plan():
    return drafted(table(1000), method="average", epsilon=0.5)


def test_a_worker_that_starts_first_waits_and_is_counted_once(aggregator, rows_file):
    address = f"127.0.0.1:{free_port()}"
    with socket.create_server(("127.0.0.1", int(address.split(":")[1]))) as not_yet:
        worker = start("send", rows_file, "--id", "a", "--server", address)
        not_yet.accept()[0].close()
    aggregator(listen=address)
    receipt, privacy = worker.communicate()[0].splitlines()
    assert receipt.startswith("Worker 'a' was counted; 27 of 27 payload bits")
    assert privacy.startswith("Privacy: trusted aggregator")
    again = run_json("send", rows_file, "--id", "a", "--server", address)
    assert (again["counted"], again["already_counted"]) == (0, 1)


def test_faults_give_one_line(aggregator, rows_file, tmp_path):
    address = aggregator().address
    nowhere = ["--server", f"127.0.0.1:{free_port()}", "--timeout", 0.2]
    assert "cannot reach the aggregator" in error_line("send", rows_file, "--id", "a", *nowhere, status=1)
    assert "cannot reach the aggregator" in error_line("status", *nowhere, status=1)
    (tmp_path / "no-x.csv").write_text("y,z\n1,2\n")
    assert "'x'" in error_line("send", tmp_path / "no-x.csv", "--id", "a", "--server", address, status=2)
    with Client(address) as client:
        client.close_study(force=True)
    assert "closed" in error_line("send", rows_file, "--id", "a", "--server", address, status=1)


def test_a_peer_that_never_answers_does_not_hold_a_worker():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(FedshotError, match="cannot reach"):
        send(table(4), "a", Endpoint(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0))


@pytest.mark.parametrize("worker", ["", "w" * 65, "a\0b", "\udcff"])
def test_a_bad_id_is_refused_before_any_call(worker):
    with pytest.raises(InputError, match="bad id"):
        send(table(4), worker, f"127.0.0.1:{free_port()}")


def submits(address, **options):
    with Recorder(address) as recorder:
        for number in range(15):
            send(table(4), f"w{number}", recorder.address, **options)
    return [message for message in recorder.messages() if message]


def test_a_private_signal_is_noised_once_even_for_a_fresh_aggregator(aggregator, private_plan, tmp_path):
    first = submits(aggregator(private_plan).address)
    assert submits(aggregator(private_plan).address) == first
    assert submits(aggregator(private_plan).address, outbox=tmp_path / "other") != first


def test_fleets_that_race_release_one_signal_for_each_worker(aggregator, private_plan):
    address = aggregator(private_plan).address
    fleets = [Fleet(table(1000), address, part=part) for part in [(0, 1), (0, 1), (0, 2), (1, 3)]]
    with ThreadPoolExecutor(4) as pool:
        receipts = list(pool.map(lambda fleet: fleet.send(relay=True), fleets))
    assert [receipt.signals for receipt in receipts] == [1000, 1000, 500, 333]
    assert (sum(r.counted for r in receipts), sum(r.refused for r in receipts)) == (1000, 0)


def test_processes_that_race_to_start_an_outbox_release_one_signal(tmp_path):
    plan = plan_file(tmp_path, drafted(table(1000), method="average", epsilon=20))
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        for attempt in range(40):
            racer = partial(encode, table(4), "a", outbox=tmp_path / str(attempt))
            assert len({signal.packed for signal in pool.map(racer, [plan] * 4, 1)}) == 1


def test_a_new_run_or_study_takes_the_new_rows(aggregator):
    results = []
    for plan, seed in [(PLAN, 0), (PLAN, 1), (plan_with(seed=1), 2)]:
        served = aggregator(plan)
        receipt = send(table(4, seed), "a", served.address)
        assert (receipt.counted, receipt.stale) == (1, 0)
        results.append(round(served.result().estimate["x"], 2))
    assert len(set(results)) == 3


def test_nothing_is_sent_that_could_not_be_saved(aggregator, rows_file):
    served = aggregator()
    with pytest.raises(FedshotError, match="cannot save signals"):
        send(table(4), "a", served.address, outbox=rows_file)
    assert served.result().workers == 0


def test_the_owner_has_the_last_word(aggregator, private_plan, rows_file):
    refused = [
        (PLAN, Consent(max_epsilon=8), "no epsilon"),
        (private_plan, Consent(max_epsilon=0.4), "epsilon 0.5"),
        (private_plan, Consent(max_epsilon=float("nan")), "epsilon 0.5"),
        (plan_with(epsilon=1, delta=0.5), Consent(max_epsilon=1), "delta 0.5"),
        (PLAN, Consent(columns=["x"]), "reads 'y'"),
        (plan_with(worker_column="name"), Consent(columns=["x", "y"]), "reads 'name'"),
    ]
    for plan, consent, reason in refused:
        with pytest.raises(InputError, match=f"plan refused.*{reason}"):
            Fleet(table(4), plan=plan, consent=consent)
    command = ["send", rows_file, "--id", "a", "--server", aggregator(private_plan).address]
    assert "plan refused" in error_line(*command, "--max-epsilon", 0.1, status=2)
    assert "epsilon 0.5" in run(*command, "--max-epsilon", 0.5, "--allow-columns", "x, y").stdout


def test_every_way_of_sending_a_fleet_gives_one_result(aggregator):
    columns = table(600) | {
        "id": [f"{number:03}" for number in np.random.default_rng(0).integers(0, 99, 600)]
    }
    ways = [([(0, 1)], {}), ([(0, 1)], {"relay": True}), ([(0, 1)], {"processes": 2}), ([(1, 2), (0, 2)], {})]
    results = []
    for parts, options in ways:
        served, steps = aggregator(), []
        for part in parts:
            Fleet(columns, served.address, worker_column="id", part=part).send(
                advance=steps.append, **options
            )
        results.append(served.result())
        assert sum(steps) == results[-1].workers == len(set(columns["id"]))
    assert results == [results[0]] * 4


def test_a_fleet_reports_those_that_came_too_late(aggregator, rows_file):
    address = aggregator(plan_with(close_after=4)).address
    done = run("fleet", rows_file, "--server", address, "--relay", status=1)
    assert done.stdout.startswith("Signals: 4 counted, 2 refused")
    assert "2 of 6 signals were refused (CLOSED), first worker '5'" in done.stderr


def test_an_error_in_a_worker_process_reaches_the_fleet():
    fleet = Fleet(table(4), Endpoint(f"127.0.0.1:{free_port()}", timeout=0), plan=PLAN)
    with pytest.raises(FedshotError, match="cannot reach"):
        fleet.send(processes=2)


def test_a_saved_signal_for_a_lost_plan_is_not_made_again(aggregator):
    encode(table(4), "a", PLAN)
    rounded_otherwise = msgspec.structs.replace(PLAN, unit=2.0000001)
    with pytest.raises(FedshotError, match=r"UNKNOWN_PLAN.*new seed"):
        send(table(4), "a", aggregator(rounded_otherwise).address, plan=rounded_otherwise)


def test_a_plan_file_cannot_hold_waves():
    with pytest.raises(InputError, match="downlink = false"):
        encode(table(4), "a", drafted(table(1000), method="waves"))
