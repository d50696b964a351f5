"""docker-compose.yml, on a real engine."""

import json
import os
import re
import subprocess
import time

import pytest

from deployment.support import DEAD_PROXY, ROOT, files_in, output_of, rehearsed, write_case
from fedshot.simulation import Experiment, simulate
from fedshot_server import TokenKey
from harness import wait_for

pytestmark = pytest.mark.docker


class Project:
    def __init__(self, engine):
        self.engine, self.name, self.settings = engine, f"fedshot-test-{os.urandom(4).hex()}", {}
        self.command = ["docker", "compose", "--project-directory", str(ROOT), "-p", self.name]
        self.process = None

    def containers(self, service=None):
        labels = [f"com.docker.compose.project={self.name}"]
        labels += [f"com.docker.compose.service={service}"] if service else []
        return self.engine.containers.list(all=True, filters={"label": labels}, ignore_removed=True)

    def start(self, **settings):
        self.settings = os.environ | {name: str(value) for name, value in settings.items()}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(
            [*self.command, "up", "--build"], env=self.settings, text=True, **pipes
        )

    def finish(self, seconds=500):
        """Returns what `up` printed, and the result."""
        printed = self.process.communicate(timeout=seconds)[0]
        assert self.process.returncode == 0, printed
        states = {c.name: (c.status, c.attrs["State"]["ExitCode"]) for c in self.containers()}
        assert set(states.values()) == {("exited", 0)}, printed
        report = output_of(
            *self.command, "run", "--rm", "--no-deps", "-T", "report", "--json", env=self.settings
        )
        return printed, json.loads(report)

    def up(self, **settings):
        self.start(**settings)
        return self.finish()

    def kill(self):
        output_of(*self.command, "kill", env=self.settings)
        self.process.communicate(timeout=100)

    def counted(self):
        """So far. 0 while the aggregator is away."""
        time.sleep(1)  # each call starts a process
        running = [c for c in self.containers("aggregator") if c.status == "running"]
        if not running:
            return 0
        key = TokenKey(files_in(running[0], "/secrets")["aggregator/token.key"].strip())
        status, (printed, _) = running[0].exec_run(
            "fedshot status --ca=/secrets/aggregator/ca.pem --json",
            environment={"FEDSHOT_TOKEN": key.issue("operator")},
            demux=True,
        )
        return 0 if status else json.loads(printed)["workers"]


@pytest.fixture
def project(engine):
    project = Project(engine)
    yield project
    project.process.kill()
    output_of(*project.command, "down", "--volumes")


def assert_as_good_as_simulate(result, m, instances):
    """The first instance has the very rows and noise of the containers."""
    same, many = simulate([Experiment("poisson", "mre-c", m, 200, 2, 256, k) for k in (1, instances)])
    print(f"m = {m}: error {result['error']:.5f}, and simulate's mean {many.mean_error:.5f}")
    assert (result["method"], result["workers"], result["reliable"]) == ("mre-c", m, True)
    assert result["error"] == pytest.approx(same.mean_error, rel=1e-3)
    assert result["error"] <= 3 * many.mean_error


def test_the_defaults_run_all_of_mre_c_and_later_runs_lose_no_result(project):
    printed, first = project.up()
    assert re.search(r"term +estimate +truth", printed)
    assert "tls=true" in printed.lower()
    assert_as_good_as_simulate(first, 10_000, 10)
    vote = first["details"]["vote"]
    # Votes are local minimisers, so they gather on the few grid points around the truth.
    assert 1 < vote["candidates"] < vote["grid_points"]
    assert vote["leading"][1]["votes"] > 100
    assert first["details"]["sub_signals"]["eliminated"] > 0

    assert {c.image.id for c in project.containers()} == {project.engine.images.get("fedshot:local").id}
    assert {c.attrs["Config"]["User"] for c in project.containers()} == {"10001:10001"}
    secrets = {
        s: set(files_in(project.containers(s)[0], "/secrets")) for s in ("aggregator", "workers", "report")
    }
    assert secrets == {
        "aggregator": {f"aggregator/{name}" for name in ("ca.pem", "server.pem", "server.key", "token.key")},
        "workers": {"workers/ca.pem", "workers/fleet.token"},
        "report": {"operator/ca.pem", "operator/operator.token"},
    }

    _, other = project.up(WORKERS=3000, ROWS=2, BITS=64, METHOD="waves", CONTAINERS=3, SET="patience=1")
    assert (other["workers"], other["bits"], other["method"]) == (3000, 64, "waves")
    assert len(other["details"]["waves"]) > 1
    assert len(project.containers("workers")) == 3

    for _ in range(2):  # after other settings, and then after the same
        printed, again = project.up()
        assert "is already closed" in printed
        assert again == first


def test_100_000_workers_outlast_restarts_of_the_aggregator(project):
    project.start(WORKERS=100_000)
    before = wait_for(project.counted, 200)
    [aggregator] = project.containers("aggregator")
    wait_for(lambda: aggregator.reload() or aggregator.attrs["State"]["Health"]["Status"] == "healthy")
    aggregator.restart()
    wait_for(lambda: project.counted() > before + 10_000, 200)
    aggregator.restart(timeout=0)  # SIGKILL
    assert wait_for(project.counted) < 100_000
    assert_as_good_as_simulate(project.finish()[1], 100_000, 4)


def test_a_run_that_was_interrupted_while_closing_gives_its_result(project):
    project.start(WORKERS=30_000, ROWS=1)
    counted = wait_for(project.counted, 200)
    project.kill()
    script = """
from fedshot_server.state.head import Stage
from fedshot_server.state.tables import Tables
from fedshot_server.stores import open_store
with (tables := Tables(open_store("/state/current/state.db"))).store.transaction():
    tables.save_head(tables.head().changed(stage=Stage.CLOSING, forced=True))
"""
    output_of(
        *project.command, "run", "--rm", "--no-deps", "-T", "--entrypoint=python", "report", "-", input=script
    )
    assert counted <= project.up(WORKERS=30_000, ROWS=1)[1]["workers"] < 30_000


def test_a_slow_container_is_waited_for_and_a_lost_one_is_made_up_for(project):
    project.start(WORKERS=30_000, ROWS=1)
    wait_for(lambda: project.counted() > 2000, 200)
    slow, [report] = project.containers("workers")[0], project.containers("report")
    slow.pause()
    wait_for(lambda: report.reload() or report.status != "created", 200)
    time.sleep(10)  # ample to close the study
    assert 15_000 <= project.counted() < 30_000
    slow.kill()
    assert report.wait(timeout=100)["StatusCode"] == 1
    assert b"the study stays open" in report.logs()
    project.kill()

    printed, result = project.up(WORKERS=30_000, ROWS=1, CONTAINERS=3)
    assert re.search(r"[1-9][\d,]* already counted", printed)
    [same] = simulate([Experiment("poisson", "mre-c", 30_000, 1, 2, 256)])
    assert (result["workers"], result["error"]) == (30_000, pytest.approx(same.mean_error, rel=1e-3))


def test_containers_go_round_the_hosts_proxy(project, host_proxy):
    project.start(WORKERS=200, ROWS=1)
    assert project.finish(100)[1]["workers"] == 200
    assert f"https_proxy={DEAD_PROXY}" in project.containers("workers")[0].attrs["Config"]["Env"]


def test_a_run_ends_with_its_report_even_if_the_result_is_not_reliable(project):
    for settings in ({}, {"SET": "close_after=2"}):
        printed, result = project.up(WORKERS=2, ROWS=1, METHOD="average", **settings)
        assert (result["workers"], result["reliable"]) == (2, False)
        assert f"signals_erased={str(not settings).lower()}" in printed


def test_a_study_and_table_of_ones_own(project, tmp_path):
    expected = write_case(tmp_path, [f"site {number}" for number in range(150)], 4, method="surrogate")
    own = {"STUDY": tmp_path / "study.toml", "DATA": tmp_path / "all.csv"}
    printed, result = project.up(**own)
    assert "from the pooled fit" in printed
    assert (result["workers"], result["estimate"]) == (150, pytest.approx(expected))

    own["DATA"].write_text("".join(own["DATA"].read_text().splitlines(keepends=True)[:-100]))
    assert project.up(**own)[1]["estimate"] == pytest.approx(rehearsed(tmp_path)) != expected

    own["DATA"].write_text("x,site\n1,a\n")
    project.start(**own)
    assert "unknown column 'y'" in project.process.communicate(timeout=200)[0]
    assert project.process.returncode != 0
    assert "running" not in {container.status for container in project.containers()}
