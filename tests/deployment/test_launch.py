"""`fedshot launch`."""

import signal
from io import BytesIO

import pyarrow.parquet
import pytest

from deployment.support import files_in, write_case
from fedshot.api import plan_study
from fedshot.protocol.reading import read_rows
from fedshot.study.draft import draft_study
from fedshot_cli.launch.tables import split_table
from harness import error_line, run, run_json, start, wait_for

SITES = ["oslo", "-bergen", "tromsø", "007"]


@pytest.fixture
def leftovers(engine):
    """Containers, networks and volumes that were not there before the test."""

    def everything():
        api = engine.api
        volumes = [volume["Name"] for volume in api.volumes()["Volumes"] or []]
        return {*(thing["Id"] for thing in [*api.containers(all=True), *api.networks()]), *volumes}

    before = everything()
    return lambda: everything() - before


@pytest.mark.docker
@pytest.mark.parametrize(("data", "options"), [("all.csv", []), ("rows", ["--set", "close_after=4"])])
def test_containers_give_the_rehearsed_result(leftovers, host_proxy, tmp_path, data, options):
    expected = write_case(tmp_path, SITES, 30)
    result = run_json("launch", tmp_path / "study.toml", tmp_path / data, "--parallel", 3, *options)
    assert (result["workers"], result["estimate"]) == (4, pytest.approx(expected))
    assert not leftovers()


@pytest.mark.docker
def test_a_worker_has_only_its_own_rows_and_token_and_ctrl_c_leaves_nothing(engine, leftovers, tmp_path):
    write_case(tmp_path, SITES, 30)
    launcher = start("launch", tmp_path / "study.toml", tmp_path / "all.csv")
    running = {"label": "fedshot.launch.role=worker"}
    [worker, *_] = wait_for(lambda: engine.containers.list(filters=running, ignore_removed=True))
    worker.pause()
    files, mounts = files_in(worker, "/state"), worker.attrs["Mounts"]
    launcher.send_signal(signal.SIGINT)
    assert launcher.communicate(timeout=100)[1].endswith("fedshot: interrupted\n")
    assert launcher.returncode == 130
    assert not leftovers()

    assert [mount["Type"] for mount in mounts] == ["volume"]
    assert {name for name in files if ".db" not in name} == {"rows", "ca.pem", "token"}
    assert files["token"].startswith(b"worker.")
    own = tmp_path / "rows" / f"{worker.attrs['Args'][2].removeprefix('--id=')}.csv"
    rows = pyarrow.parquet.read_table(BytesIO(files["rows"])).to_pylist()
    assert [f"{row['x']},{row['y']}" for row in rows] == own.read_text().split()[1:]


@pytest.mark.docker
def test_a_failure_is_named_and_leaves_nothing(leftovers, tmp_path):
    write_case(tmp_path, SITES, 30)
    (tmp_path / "rows/oslo.csv").write_text("x,y\n1,many\n")
    arguments = ["launch", tmp_path / "study.toml", tmp_path / "rows"]
    last = run(*arguments, status=2).stderr.splitlines()[-1]
    assert "worker 'oslo' ended with status 2" in last
    assert "'many' is not a number" in last
    assert "docker compose build" in error_line(*arguments, "--image", "fedshot:absent", status=2)
    assert not leftovers()


def test_no_engine_gives_one_line(tmp_path):
    write_case(tmp_path, SITES, 30)
    absent = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    line = error_line("launch", tmp_path / "study.toml", tmp_path / "rows", env=absent, status=1)
    assert "cannot use Docker" in line


@pytest.mark.parametrize("worker_column", ["site", None])
def test_a_split_table_gives_each_worker_the_rows_that_a_fleet_would(tmp_path, worker_column):
    lines = [f"{n % 7},5;{n + 1};{'ab'[n % 2]};0{n % 3};private" for n in range(24)]
    (tmp_path / "all.csv").write_text("\n".join(["y;x;kind;site;note", "1,5;;a;09;private", *lines]))
    formula = "y ~ log(x) + C(kind)"
    plan = plan_study(
        draft_study(tmp_path / "all.csv", formula, worker_column=worker_column, method="average")
    )
    whole, tables = (
        read_rows(tmp_path / "all.csv", plan, worker_column),
        split_table(tmp_path / "all.csv", plan),
    )
    assert list(tables) == whole.ids.tolist()
    for number, content in enumerate(tables.values()):
        assert b"private" not in content
        (tmp_path / "own").write_bytes(content)
        own, expected = read_rows(tmp_path / "own", plan, one_worker=True).rows, whole.rows.select([number])
        assert (own.x.tolist(), own.columns["response"].tolist()) == (
            expected.x.tolist(),
            expected.columns["response"].tolist(),
        )
