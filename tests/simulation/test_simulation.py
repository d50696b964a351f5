import csv
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from fedshot.inference.pooled import pooled_fit
from fedshot.protocol.noise import worker_keys
from fedshot.simulation import PROBLEMS, Experiment, SyntheticFleet, open_pool, simulate
from fedshot.simulation.experiment import pooled_minimiser
from harness import error_line, free_port, run, run_json, start, unavailable, wait_for

SMALL = [Experiment("logistic", method, 3000, instances=2, seed=5) for method in ("mre-c", "waves")]


def test_any_part_of_a_fleet_can_be_drawn_by_itself():
    fleet = SyntheticFleet("poisson", 5000, n=3, d=3)
    whole, part = fleet.rows(0, 5000), fleet.rows(995, 2003)
    assert (whole.x[3 * 995 : 3 * 2003] == part.x).all()
    assert (whole.columns["response"][3 * 995 : 3 * 2003] == part.columns["response"]).all()
    assert (fleet.keys(995, 2003) == worker_keys(fleet.ids(995, 2003))).all()


def test_ridge_rows_have_the_papers_distribution():
    fleet = SyntheticFleet("ridge", 100_000, d=3)
    rows = fleet.rows(0, fleet.m)
    normals = np.column_stack([rows.x, (rows.columns["response"] - rows.x @ (1.1 * fleet.minimiser)) / 0.1])
    assert min(stats.kstest(column, "norm").pvalue for column in normals.T) > 1e-3
    assert np.corrcoef(np.hstack([normals, normals**2]).T) == pytest.approx(np.eye(8), abs=0.02)


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_stated_minimiser_and_the_streamed_pooled_fit_are_right(problem):
    fleet = SyntheticFleet(problem, 50_000, n=2, d=3, seed=1)
    plan = fleet.plan(method="average")
    pooled, errors = pooled_fit(plan, fleet.rows(0, fleet.m))
    assert (np.abs(pooled - fleet.minimiser) < 4 * errors).all()
    assert (np.abs(pooled_minimiser(fleet, plan) - pooled) < 0.01 * errors).all()


def test_the_expected_kinked_loss_has_a_jump_in_curvature_at_its_minimiser():
    fleet = SyntheticFleet("kinked", 10_000)
    plan = fleet.plan(method="mre-c")
    loss = plan.objective(fleet.rows(0, fleet.m).pooled())
    points = (plan.coordinates.point(fleet.minimiser + side) for side in (-1e-9, 1e-9))
    below, above = (loss.derivatives(point).curvature for point in points)
    assert above == pytest.approx(4 * below)


def test_chunks_and_processes_change_nothing():
    large = [*SMALL, Experiment("ridge", "mre-c", 400_000)]  # enough work for the pool to be used
    expected = simulate(large)
    assert simulate(SMALL, chunk=701) == expected[:2]
    with open_pool(2) as pool:
        assert simulate(large, pool) == expected
        assert simulate(large[2:], pool, chunk=70_001) == expected[2:]


def test_a_dask_cluster_gives_the_same_result_as_this_machine():
    try:
        from distributed import LocalCluster
    except ImportError:
        unavailable("Dask is not installed")
    arguments = [
        "simulate",
        "--problem",
        "logistic",
        "--method",
        "mre-c,waves",
        "-m",
        20_000,
        "--chunk",
        5000,
    ]
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        assert run_json(*arguments, "--scheduler", cluster.scheduler_address) == run_json(*arguments)
        assert sum(prefix.state_counts["memory"] for prefix in cluster.scheduler.task_prefixes.values()) >= 8


@pytest.mark.slow
def test_a_lost_scheduler_ends_the_run():
    try:
        from distributed import LocalCluster
    except ImportError:
        unavailable("Dask is not installed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        process = start("simulate", "-m", 10**7, "--chunk", 2000, "--scheduler", cluster.scheduler_address)
        wait_for(lambda: cluster.scheduler.task_prefixes)
    try:
        errors = process.communicate(timeout=90)[1]
    finally:
        process.kill()
    assert process.returncode == 1
    [line] = errors.splitlines()
    assert line.startswith("fedshot: the Dask cluster at")


@pytest.mark.slow
def test_an_unreachable_scheduler_is_named():
    address = f"127.0.0.1:{free_port()}"
    assert address in error_line("simulate", "--scheduler", address, status=1)


def test_one_experiment_prints_one_flat_object():
    found = run_json("simulate", "--problem", "ridge", "--method", "mre-c", "-m", "1e4", "--bits", 27)
    assert found["max_payload_bits"] <= found["bits"] == 27
    assert 0 < found["pooled_error"] < 0.01
    assert 0 < found["mean_error"] < 0.05


def test_a_sweep_writes_its_table_and_its_plot(tmp_path):
    table, plot = tmp_path / "runs.csv", tmp_path / "error.svg"
    arguments = ["--method", "mre-c", "--method", "average", "-m", 2000, "--bits", "16,64", "--instances", 2]
    runs = run_json("simulate", *arguments, "--csv", table, "--plot", plot)["runs"]
    assert [(one["method"], one["bits"]) for one in runs] == [
        (m, b) for m in ("mre-c", "average") for b in (16, 64)
    ]
    written = csv.DictReader(table.read_text().splitlines())
    assert [float(row["mean_error"]) for row in written] == [one["mean_error"] for one in runs]
    assert all(text in plot.read_text() for text in ("bits per worker", "pooled fit", "lower bound"))


def test_study_keys_reach_the_workers():
    plain, private = (run("simulate", *more).stdout for more in ([], ["--set", "epsilon=1"]))
    errors = [float(output.splitlines()[1].split()[6]) for output in (plain, private)]
    assert errors[1] > 3 * errors[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--problem", "ridg"], "did you mean 'ridge'"),
        (["-m", "1.5"], "whole numbers"),
        (["-m", "1e12"], "m must be between"),
        (["-d", 12], "waves"),
        (["--instances", 0], "instances"),
        (["--set", "ridge=1"], "belongs to the problem"),
        (["--plot", "error.png"], "several values"),
        (["--csv", "no/such/folder.csv"], "cannot write"),
    ],
)
def test_bad_options_get_one_line(arguments, cause):
    assert cause in error_line("simulate", *arguments, status=2)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_fleet():
    script = (
        "import resource, sys; from fedshot.simulation import Experiment, simulate;"
        "simulate([Experiment('logistic', 'mre-c', int(sys.argv[1]))]);"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    )
    small, large = (
        int(subprocess.check_output([sys.executable, "-c", script, str(m)])) for m in (6 * 10**6, 3 * 10**7)
    )
    assert large < 1.3 * small
