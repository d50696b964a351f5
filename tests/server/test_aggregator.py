"""A study's life, from starting to closing, and what the operator sees of it."""

import json
import os
import sqlite3
import stat
import urllib.request
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from calls import (
    PLAN,
    PLAN_FILE,
    csv_file,
    make_signals,
    offline_result,
    plan_file,
    plan_with,
    requests_of,
    stub_of,
    table,
)
from fedshot.errors import FedshotError, InputError
from fedshot_server import read_result
from fedshot_worker import Client, Fleet
from harness import FLIGHTS, error_line, free_port, run, run_json, start


def test_aircraft_go_from_init_to_a_result_that_outlives_the_server(serve, tmp_path):
    study = tmp_path / "study.toml"
    model = ["--formula", "air_time ~ distance", "--worker-column", "tailnum", "--method", "mre-c"]
    run("init", FLIGHTS, *model, "--bits", 96, "--seed", 0, "-o", study)
    served = serve(study)
    at = ["--server", served.address]
    sent = run_json("fleet", FLIGHTS, *at, "--worker-column", "tailnum")
    assert (sent["counted"], sent["dropped_rows"]) == (2358, 75)
    assert run_json("status", *at).items() >= {"workers": 2358, "closed": False}.items()
    assert run_json("close", *at)["closed"]
    result = run_json("result", *at)
    assert result["max_payload_bits"] <= result["bits"] == 96
    for miles in (500, 2000):
        minutes = result["estimate"]["Intercept"] + miles * result["estimate"]["distance"]
        assert minutes == pytest.approx(23.651 + miles * 0.12804, abs=10)
    assert served.stop() == 0
    assert run_json("result", "--state", served.state) == result


def test_serve_can_print_the_result_and_exit_while_the_operator_watches(serve, tmp_path):
    plan = plan_with(close_after=50)
    served = serve(plan_file(tmp_path, plan), "--exit-on-close", "--json", "--log", "json")
    watcher = start("status", "--watch", "--server", served.address)
    assert watcher.stdout.readline().startswith("open: 0 workers")
    signals = make_signals(plan, 50)
    with Client(served.address) as client:
        client.submit_batch(signals)
    # It is "closed" while its result is decoded, and then held, since that is not reliable.
    assert watcher.communicate()[0].startswith(("closed: 50 workers", "held: 50 workers"))
    assert json.loads(served.process.communicate()[0]).items() >= offline_result(plan, signals).items()
    assert (watcher.returncode, served.process.returncode) == (0, 0)
    assert [json.loads(line)["event"] for line in served.log.splitlines()] == ["serving", "closed", "stopped"]


def test_a_deadline_closes_an_idle_study(aggregator):
    served = aggregator(plan_with(deadline=datetime.now(UTC) + timedelta(seconds=0.5)))
    assert served.wait_until_closed(30)
    assert datetime.now(UTC) >= served.plan.study.deadline


def test_sigterm_answers_the_calls_in_progress(serve):
    served = serve(PLAN_FILE)
    stub = stub_of(served.address)
    calls = [stub.Submit.future(request) for request in requests_of(make_signals(PLAN, 3000))]
    calls[0].result()
    assert served.stop() == 0
    acknowledged = sum(call.exception() is None for call in calls)
    assert read_result(served.state).workers == acknowledged  # nothing was stored and left unanswered


def test_a_second_aggregator_on_the_same_port_or_state_is_refused(aggregator, tmp_path):
    first = aggregator(state=tmp_path / "first.db")
    arguments = ["serve", PLAN_FILE, "--state", tmp_path / "second.db", "--listen", first.address]
    assert "cannot listen" in error_line(*arguments, status=1)
    (tmp_path / "link.db").symlink_to(tmp_path / "first.db")
    for state in ("first.db", "link.db"):
        with pytest.raises(FedshotError, match="another aggregator is using"):
            aggregator(state=tmp_path / state)
    with pytest.raises(FedshotError, match="cannot listen"):
        aggregator(listen=first.address.replace("127.0.0.1", "localhost"))
    assert Fleet(table(5), first.address).send().counted == 5


def test_what_is_not_a_state_is_refused_and_left_alone(aggregator, tmp_path):
    csv_file(tmp_path / "rows.csv", table(100))
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE theirs (x)")
    for name in ("rows.csv", "other.db"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match="not the state of a study"):
            aggregator(state=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    with pytest.raises(InputError, match="no such state"):
        read_result(tmp_path / "absent.db")


@pytest.mark.parametrize(("allowed", "expected"), [(10_240, "10240"), (256, "256")])
def test_serving_starts_where_the_system_allows_few_open_files(serve, tmp_path, allowed, expected):
    """As on older macOS, whose hard limit says "unlimited"."""
    (tmp_path / "sitecustomize.py").write_text(f"""
import pathlib, resource
soft = pathlib.Path(__file__).with_name("soft")
soft.write_text("256")
def setrlimit(kind, limits):
    if limits[0] > {allowed}:
        raise ValueError("current limit exceeds maximum limit")
    soft.write_text(str(limits[0]))
resource.getrlimit, resource.setrlimit = lambda kind: (256, 2**63 - 1), setrlimit
""")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert serve(PLAN_FILE, env={"PYTHONPATH": path}).stop() == 0
    assert (tmp_path / "soft").read_text() == expected


def test_a_bad_study_file_gives_one_line(tmp_path):
    (tmp_path / "study.toml").write_text('formula = "y ~ x"\nmethd = "average"\n')
    assert "methd" in error_line("serve", tmp_path / "study.toml", status=2)
    assert not (tmp_path / "study.db").exists()


@pytest.mark.parametrize("password", ["hunter2", "a@hunter2", "%zzhunter2", "a/hunter2", "a:hunter2"])
def test_errors_never_quote_the_database_password(aggregator, password):
    with pytest.raises(FedshotError) as error:
        aggregator(state=f"postgresql://localhost:{password}@127.0.0.1:{free_port()}/study")
    assert "hunter2" not in str(error.value)


def test_state_and_saved_signals_are_private(aggregator, tmp_path, own_outbox):
    Fleet(table(5), aggregator(state=tmp_path / "state.db").address).send()
    files = [*tmp_path.glob("state.db*"), own_outbox, *own_outbox.iterdir()]
    assert len(files) >= 5
    assert {stat.S_IMODE(file.stat().st_mode) & 0o077 for file in files} == {0}


def test_metrics_count_outcomes(aggregator):
    served = aggregator(metrics="127.0.0.1:0")
    with Client(served.address) as client:
        client.submit_batch(make_signals(PLAN, 3))
        client.submit_batch(make_signals(PLAN, 2, seed=1))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = direct.open(f"http://{served.metrics_address}/metrics").read().decode().splitlines()
    assert {
        "fedshot_workers 3.0",
        'fedshot_signals_total{outcome="counted"} 3.0',
        'fedshot_signals_total{outcome="conflict"} 2.0',
    } <= set(lines)
