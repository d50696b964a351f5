import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

from calls import PLAN, csv_file, table
from fedshot_server import Aggregator
from harness import Postgres, Served

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # tests run side by side
threadpool_limits(1)


@pytest.fixture(autouse=True)
def own_outbox(tmp_path_factory, monkeypatch):
    """No test reads or writes the signals that the user has saved, or follows the user's settings."""
    for name in [name for name in os.environ if name.startswith("FEDSHOT_")]:
        if name != "FEDSHOT_REQUIRE_TOOLS":
            monkeypatch.delenv(name)
    folder = tmp_path_factory.getbasetemp() / f"state-{os.urandom(6).hex()}"
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder / "fedshot"


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    server.start()
    yield server
    server.remove()


@pytest.fixture(params=["sqlite", "postgres"])
def state(request, tmp_path):
    """An empty state, in each store."""
    if request.param == "sqlite":
        return str(tmp_path / "state.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def found_in_files(state, request):
    """found_in_files(values) counts those that are anywhere in the files of `state`, in use or not."""

    def files():
        if "://" not in state:
            return Path(state).parent.glob("state.db*")
        import psycopg

        with psycopg.connect(state) as connection:
            connection.execute("CHECKPOINT")
            [(database,)] = connection.execute(
                "SELECT oid FROM pg_database WHERE datname = current_database()"
            )
        return (request.getfixturevalue("postgres").folder / f"data/base/{database}").iterdir()

    def found_in_files(values):
        # In another process: closing a SQLite file here would drop the locks of an aggregator in this one.
        content = subprocess.run(["cat", *files()], capture_output=True).stdout
        return sum(bytes(value) in content for value in values)

    return found_in_files


@pytest.fixture
def serve(tmp_path):
    """serve(study_or_plan_file, *options, state=None) starts `fedshot serve`. It is killed after the test."""
    started = []

    def serve(study, *options, state=None, start=True, **process_options):
        started.append(
            Served(study, state or tmp_path / f"state-{len(started)}.db", *options, **process_options)
        )
        return started[-1].start() if start else started[-1]

    yield serve
    for served in started:
        served.kill()


@pytest.fixture
def aggregator(tmp_path):
    """aggregator(plan, state=None) serves from a thread of the test's process: far quicker than `serve`."""
    with ExitStack() as running:
        states = (tmp_path / f"aggregator-{number}.db" for number in range(100))

        def aggregator(plan=PLAN, state=None, listen="127.0.0.1:0", **options):
            return running.enter_context(Aggregator(plan, state or next(states), listen, **options))

        yield aggregator


@pytest.fixture
def rows_file(tmp_path):
    return csv_file(tmp_path / "rows.csv", table(6))
