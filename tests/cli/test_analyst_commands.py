"""`fedshot init` and `fedshot fit`, as real processes."""

import contextlib
import os
import subprocess

import pytest

from fedshot import draft_study, load_study, write_study
from fedshot_server import Aggregator, read_result
from harness import FLIGHTS, error_line, run, run_json, start

MODEL = ["--formula", "air_time ~ distance"]


@pytest.mark.parametrize("grouping", [[], ["--worker-column", "tailnum"]])
def test_fit_gives_the_result_of_init_serve_and_fleet(tmp_path, serve, grouping):
    options = [*MODEL, *grouping, "--method", "mre-c", "--bits", 96, "--seed", 5]
    run("init", FLIGHTS, *options, "-o", tmp_path / "study.toml")
    address = serve(tmp_path / "study.toml").address
    run("fleet", FLIGHTS, "--server", address, "--relay")
    served = run_json("result", "--server", address, "--report", tmp_path / "report.html")
    rehearsed = run_json("fit", FLIGHTS, *options)

    for key in ("method", "bits", "max_payload_bits", "workers", "estimate", "std_error", "reliable"):
        assert served[key] == rehearsed[key]
    assert rehearsed["pooled"]["distance"] == pytest.approx(0.128, abs=0.001)
    assert rehearsed["dropped"] == 75
    assert "The gradient field" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_init_draws_a_seed_and_keeps_the_study_that_it_replaces(tmp_path):
    path = tmp_path / "study.toml"
    run("init", FLIGHTS, *MODEL, "-o", path, "--set", "close_after=10")
    assert "dropped 75" in run("init", FLIGHTS, *MODEL, "-o", path).stderr
    earlier, later = load_study(tmp_path / "study.toml.1.bak"), load_study(path)
    assert (earlier.close_after, later.close_after) == (10, None)
    assert earlier.seed != later.seed


def test_fit_rehearses_an_edited_study(tmp_path):
    path = tmp_path / "study.toml"
    write_study(draft_study(FLIGHTS, "air_time ~ distance", worker_column="origin", bits=900), path)
    result = run_json("fit", FLIGHTS, "--study", path)
    assert (result["workers"], result["bits"], result["reliable"]) == (3, 900, True)
    assert "either --formula or --study" in error_line("fit", FLIGHTS, *MODEL, "--study", path, status=2)


def test_fit_reads_a_pipe_and_prints_both_of_mre_cs_answers():
    done = run("fit", "-", *MODEL, "--method", "mre-c", stdin=FLIGHTS.read_text())
    for part in ("grid answer", "pooled fit", "votes", "eliminated", "Nodes filled", "Privacy", "Verdict"):
        assert part in done.stdout
    assert done.stderr == ""  # no progress in a pipe


def test_a_sweep_has_a_line_for_each_budget_and_size(tmp_path):
    grid = ["--sweep-bits", "32,64", "--sweep-workers", "500,2000", "--repeats", 2]
    trials = run_json("fit", FLIGHTS, *MODEL, *grid, "--csv", tmp_path / "sweep.csv")["sweep"]
    assert [(t["workers"], t["bits"], t["runs"]) for t in trials] == [
        (workers, bits, 2) for workers in (500, 2000) for bits in (32, 64)
    ]
    assert len((tmp_path / "sweep.csv").read_text().splitlines()) == 5


def test_progress_shows_on_a_terminal():
    pty = pytest.importorskip("pty")
    screen, terminal = pty.openpty()
    process = start("fit", FLIGHTS, *MODEL, stdout=subprocess.DEVNULL, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # Linux's end of file
        while chunk := file.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert b"8757/8757" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["fit", "absent.csv", *MODEL], 2, "cannot read absent.csv"),
        (["fit", FLIGHTS, *MODEL, "--set", "epsilom=1"], 2, "did you mean 'epsilon'"),
        (["fit", FLIGHTS, *MODEL, "--sweep-workers", "10000"], 2, "more than the table's 8,757"),
        (["init", FLIGHTS, *MODEL, "--method", "mre-c", "--bits", 1], 2, "the smallest that works"),
        (["init", FLIGHTS, *MODEL, "-o", "absent/study.toml"], 1, "absent/study.toml: No such file"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    assert message in error_line(*arguments, status=status)
    assert not list(tmp_path.iterdir())


def test_the_table_is_never_written_over(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("y\n1\n2\n")
    assert "the table itself" in error_line("fit", table, "--formula", "y ~ 1", "--csv", table, status=2)
    assert table.read_text() == "y\n1\n2\n"


def test_a_report_is_never_written_over_the_state(tmp_path):
    state = tmp_path / "study.db"
    Aggregator(draft_study(FLIGHTS, "air_time ~ distance"), state, "127.0.0.1:0").stop()
    assert "the state itself" in error_line("result", "--state", state, "--report", state, status=2)
    assert read_result(state).workers == 0
