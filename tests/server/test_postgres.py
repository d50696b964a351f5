"""PostgreSQL as it is run in earnest: with backups, standbys and a pooler."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pytest

from calls import (
    PLAN,
    as_json,
    exact_plan,
    make_signals,
    offline_result,
    outcomes_of,
    part,
    stub_of,
)
from fedshot.errors import FedshotError
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server import monitor, read_result
from fedshot_server.ledger import Ledger
from fedshot_server.stores import open_store
from fedshot_worker import Client
from harness import Postgres, free_port, pgbouncer, postgres_program, wait_for

SIGNALS = make_signals(PLAN, 100)
EXPECTED = offline_result(PLAN, SIGNALS)


def query(state, statement):
    with psycopg.connect(state, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def dump_in_progress(state):
    """A pg_dump that holds its locks, since nobody reads its output."""
    query(state, "CREATE TABLE bulk AS SELECT generate_series(1, 300000)")
    with subprocess.Popen([postgres_program("pg_dump"), state], stdout=subprocess.PIPE) as dump:
        dump.stdout.read(20_000)
        try:
            yield
        finally:
            dump.kill()


@pytest.mark.parametrize("state", ["postgres"], indirect=True)
def test_a_backup_holds_up_no_study_and_erasure_follows_it(aggregator, state, found_in_files):
    query(state, "CREATE SCHEMA other")
    plan = exact_plan()
    served, other = aggregator(plan, state), aggregator(PLAN, f"{state}?options=-csearch_path%3Dother")
    outcomes_of(served.address, signals := make_signals(plan, 200))
    with dump_in_progress(state), Client(served.address) as client:
        stub = stub_of(served.address)
        assert stub.Close(pb.CloseRequest(), timeout=30).status.closed
        assert set(outcomes_of(other.address, SIGNALS)) == {pb.COUNTED}
        assert (
            stub_of(other.address).Withdraw(pb.WithdrawRequest(worker="w0"), timeout=30).status.workers == 99
        )
        assert client.is_healthy()
        assert as_json(client.result()) == offline_result(plan, signals)
        assert not served.wait_until_closed(0), "the files still hold the signals"
    assert served.wait_until_closed(30)
    assert found_in_files(signals.table) == 0


def test_a_study_that_waits_for_a_lock_is_unhealthy_and_holds_up_no_other(aggregator, postgres, monkeypatch):
    monkeypatch.setattr(monitor, "STALLED_SECONDS", 0.5)
    query(state := postgres.new_database(), "CREATE SCHEMA other")
    stuck, other = aggregator(PLAN, state), aggregator(PLAN, f"{state}?options=-csearch_path%3Dother")
    with Client(stuck.address) as client:
        with psycopg.connect(state) as locker:
            locker.execute("LOCK TABLE fedshot_study")
            wait_for(lambda: not client.is_healthy(), 30)
            assert set(outcomes_of(other.address, SIGNALS)) == {pb.COUNTED}
        wait_for(client.is_healthy)


def test_a_dump_restores_the_study(aggregator, postgres):
    state, restored = postgres.new_database(), postgres.new_database()
    outcomes_of(aggregator(PLAN, state).address, SIGNALS)
    dump = subprocess.run([postgres_program("pg_dump"), state], capture_output=True, check=True).stdout
    subprocess.run([postgres_program("psql"), restored], input=dump, capture_output=True, check=True)
    assert as_json(aggregator(PLAN, restored).result()) == EXPECTED


def test_a_standby_is_read_but_never_served(request, aggregator):
    postgres = Postgres()  # the shared one has too many databases to copy quickly
    postgres.start()
    request.addfinalizer(postgres.remove)
    state = postgres.new_database()
    with aggregator(PLAN, state) as served:
        outcomes_of(served.address, part(SIGNALS, 0, 50))
    standby = Postgres(standby_of=postgres)
    standby.start()
    request.addfinalizer(standby.remove)
    on_standby = state.replace(f":{postgres.port}", f":{standby.port}")
    for url in (on_standby, f"{on_standby}?target_session_attrs=any"):
        with pytest.raises(FedshotError, match="read-only"):
            aggregator(PLAN, url)
    assert read_result(on_standby).workers == 50
    both = state.replace("@", f"@127.0.0.1:{standby.port},")
    assert outcomes_of(aggregator(PLAN, both).address, SIGNALS).count(pb.COUNTED) == 50


def test_a_database_that_turns_read_only_is_unhealthy(aggregator, postgres):
    state = postgres.new_database()
    with Client(aggregator(PLAN, state).address) as client:
        query(state, "ALTER SYSTEM SET default_transaction_read_only = on")
        try:
            query(state, "SELECT pg_reload_conf()")
            wait_for(lambda: not client.is_healthy(), 30)
        finally:
            query(state, "ALTER SYSTEM RESET default_transaction_read_only")
            query(state, "SELECT pg_reload_conf()")
        wait_for(client.is_healthy)


def test_replicas_work_behind_a_pooler_and_leave_its_sessions_as_they_were(aggregator, postgres):
    direct = postgres.new_database()
    query(direct, f"ALTER DATABASE {direct.rpartition('/')[2]} SET synchronous_commit = off")
    with pgbouncer(postgres) as port:
        state = direct.replace(f":{postgres.port}", f":{port}")
        replicas = [aggregator(PLAN, state) for _ in range(3)]
        query(direct, "ALTER TABLE fedshot_study ADD synced TEXT")
        query(
            direct,
            """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN NEW.synced = concat(OLD.synced, ' ', current_setting('synchronous_commit'));
            RETURN NEW; END $$;
            CREATE TRIGGER note BEFORE UPDATE ON fedshot_study FOR EACH ROW EXECUTE FUNCTION note()""",
        )
        for number in range(100):  # with no retries
            assert outcomes_of(replicas[number % 3].address, part(SIGNALS, number, number + 1)) == [
                pb.COUNTED
            ]
        with Client(replicas[0].address) as client:
            client.close_study(force=True)
        assert as_json(read_result(state)) == EXPECTED
        assert set(query(direct, "SELECT synced FROM fedshot_study")[0][0].split()) == {"on"}
        settings = "SELECT current_setting('synchronous_commit'), count(*) FROM pg_prepared_statements"
        assert {query(state, settings)[0] for _ in range(6)} == {("off", 0)}
        for replica in replicas:
            replica.stop()


def test_replicas_that_start_together_make_one_study(postgres):
    state = postgres.new_database()
    with ExitStack() as stores, ThreadPoolExecutor(6) as pool:
        opened = [stores.enter_context(closing(open_store(state))) for _ in range(6)]
        assert len(set(pool.map(lambda store: Ledger(store, PLAN).head.run, opened))) == 1


def test_a_connection_string_is_a_database(aggregator, postgres, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = postgres.new_database()
    state = (
        f"dbname={url.rpartition('/')[2]} host = 127.0.0.1 port={postgres.port} user=fedshot password=a://b"
    )
    outcomes_of(aggregator(PLAN, state).address, SIGNALS)
    assert as_json(read_result(url)) == EXPECTED
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "state",
    [
        "host=127.0.0.1 port=PORT password=hunter2",
        " sslmode=disable password='hunter2' host=127.0.0.1 port=PORT",
        "host=127.0.0.1 port=PORT password=a hunter2",
        "Host=127.0.0.1;Port=PORT;Password=hunter2",
        "host=127.0.0.1;port=PORT;password=hunter2",
        "postgresql:/user:hunter2@127.0.0.1:PORT/study",
        "postgres:user:hunter2@127.0.0.1:PORT",
        "user:hunter2@127.0.0.1:PORT/study",
        "mysql://user:hunter2@127.0.0.1:PORT/study",
    ],
)
def test_a_password_gets_into_no_file_name_or_message(aggregator, tmp_path, monkeypatch, state):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FedshotError) as error:
        aggregator(PLAN, state.replace("PORT", str(free_port())))
    assert "hunter2" not in str(error.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["seed=3.db", "ghost=1/state.db", "me@work.db", "12:30 #1?%.db"])
def test_an_odd_name_is_still_a_file(aggregator, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert aggregator(PLAN, name).result().workers == 0
    assert (tmp_path / name).is_file()
