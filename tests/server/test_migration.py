"""State version 1 is read as it is, and moved to the present version when it is served."""

import gzip
import sqlite3
from contextlib import closing

import pytest

from calls import FIXTURES, PLAN, outcomes_of, plan_with
from fedshot.errors import InputError
from fedshot.protocol.wire import Signals
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server import read_result
from fedshot_server.state.tables import Tables
from fedshot_server.stores import StoreError, open_store
from fedshot_worker import Client

RELEASED = FIXTURES / "released"
stages = pytest.mark.parametrize("stage", ["open", "closed"])


def load(source, state):
    """Copy a SQLite database of version 1 to a state in either store."""
    with closing(open_store(state)) as store, store.transaction():
        for name, definition in source.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'"):
            store.run(definition)
            for row in source.execute(f"SELECT * FROM {name}"):
                store.run(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", *row)


def load_small(stage, state):
    with closing(sqlite3.connect(":memory:")) as source:
        source.executescript((FIXTURES / f"state-v1-{stage}.sql").read_text())
        load(source, state)


def unpack(name, stage, path):
    path.write_bytes(gzip.decompress((RELEASED / name / f"{stage}.db.gz").read_bytes()))
    return path


def query(state, statement):
    with closing(open_store(state, serving=False)) as store, store.transaction():
        return store.run(statement)


@stages
def test_a_migrated_state_has_the_same_result_run_and_workers(aggregator, state, stage):
    load_small(stage, state)
    before = read_result(state)
    assert before.estimate == pytest.approx({"Intercept": 0.98671273876, "x": -0.75437310537}, abs=1e-10)
    assert query(state, "SELECT version FROM fedshot_study") == [(1,)]
    address = aggregator(PLAN, state).address
    assert query(state, "SELECT version FROM fedshot_study") == [(2,)]
    with Client(address) as client:
        assert client.result() == read_result(state) == before
        assert client.plan()[1] == 2085328906096204343
    again = Signals(PLAN.fingerprint, 27, [b"worker-1", b"new"], bytes.fromhex("64e39540") * 2)
    assert outcomes_of(address, again) == [pb.ALREADY_COUNTED, pb.COUNTED if stage == "open" else pb.CLOSED]


@stages
def test_a_study_with_waves_is_migrated_whole_and_loses_its_totals(
    aggregator, state, tmp_path, found_in_files, stage
):
    with closing(sqlite3.connect(unpack("waves-sites", stage, tmp_path / "source.db"))) as source:
        load(source, state)
        totals = [tally[-40:] for (tally,) in source.execute("SELECT tally FROM fedshot_plans") if tally]
    assert bool(found_in_files(totals)) == (stage == "closed")
    before = read_result(state)
    served = aggregator(RELEASED / "waves-sites/study.toml", state)
    assert served.result() == before
    if stage == "closed":
        assert served.wait_until_closed(30)
        assert found_in_files(totals) == 0


def test_a_migration_that_fails_or_is_refused_leaves_version_1(aggregator, state, monkeypatch):
    load_small("open", state)
    before = read_result(state)
    with pytest.raises(InputError, match="different study"):
        aggregator(plan_with(seed=8), state)

    def full_disk(*arguments):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Tables, "append", full_disk)
        with pytest.raises(StoreError, match="disk is full"):
            aggregator(PLAN, state)
    assert query(state, "SELECT version, workers FROM fedshot_study") == [(1, 4)]
    assert read_result(state) == aggregator(PLAN, state).result() == before


@stages
def test_reading_a_released_file_writes_nothing(tmp_path, stage):
    state = unpack("surrogate-exact", stage, tmp_path / "state.db")
    before = state.read_bytes(), state.stat().st_mtime_ns, tmp_path.stat().st_mtime_ns
    assert read_result(state).reliable
    assert (state.read_bytes(), state.stat().st_mtime_ns, tmp_path.stat().st_mtime_ns) == before


def test_a_cut_released_file_is_not_given_checksums(aggregator, tmp_path):
    state = unpack("surrogate-exact", "open", tmp_path / "state.db")
    state.write_bytes(state.read_bytes()[:-4000])
    with pytest.raises(InputError, match="cut short"):
        aggregator(RELEASED / "surrogate-exact/study.toml", state)


def test_a_released_file_that_was_copied_without_its_log_is_refused(aggregator, tmp_path):
    with closing(sqlite3.connect(tmp_path / "killed.db")) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.executescript((FIXTURES / "state-v1-open.sql").read_text())
        (tmp_path / "copy.db").write_bytes((tmp_path / "killed.db").read_bytes())
    with pytest.raises(InputError, match=r"without copy\.db-wal"):
        aggregator(PLAN, tmp_path / "copy.db")


def test_a_released_state_with_signals_missing_is_refused(aggregator, state):
    load_small("open", state)
    with closing(open_store(state)) as store, store.transaction():
        store.run("DELETE FROM fedshot_signals WHERE start = 0")
    with pytest.raises(InputError, match="is damaged"):
        aggregator(PLAN, state)
