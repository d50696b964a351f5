"""A state that was cut, changed, moved or half copied gives a refusal, and never a wrong result."""

import random
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from calls import (
    PLAN,
    PLAN_FILE,
    as_json,
    exact_plan,
    make_signals,
    offline_result,
    outcomes_of,
    part,
    plan_file,
    refusal,
    requests_of,
    stub_of,
)
from fedshot.errors import FedshotError, InputError
from fedshot.protocol.wire import Signals
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server import read_result
from fedshot_server.stores import open_store
from fedshot_worker import Client
from harness import error_line, wait_for

SIGNALS = make_signals(PLAN, 3000)
EXPECTED = offline_result(PLAN, SIGNALS)


def fill(aggregator, state, *, close=False, **keys):
    """Returns the plan and the result of a stopped study."""
    plan = exact_plan(**keys)
    signals = make_signals(plan, 1000)
    with aggregator(plan, state) as served, Client(served.address) as client:
        for first, stop in [(0, 1), (1, 50), (50, 1000)]:
            client.submit_batch(part(signals, first, stop))
        if close:
            client.close_study()
        return plan, client.result()


@pytest.mark.parametrize("cut", [1, 4000, 4096, 20_000])
def test_a_cut_file_is_refused(aggregator, tmp_path, cut):
    plan, _ = fill(aggregator, state := tmp_path / "state.db")
    state.write_bytes(content := state.read_bytes()[:-cut])
    assert "is damaged" in error_line("result", "--state", state, status=2)
    with pytest.raises(InputError, match="is damaged"):
        aggregator(plan, state)
    assert state.read_bytes() == content


@pytest.mark.parametrize("close", [False, True])
def test_no_changed_byte_or_lost_page_changes_the_result(aggregator, tmp_path, close):
    _, expected = fill(aggregator, tmp_path / "whole.db", close=close)
    whole, rng, refused = (tmp_path / "whole.db").read_bytes(), random.Random(0), 0
    used = [place for place, byte in enumerate(whole) if byte]
    flips = [(place, bytes([whole[place] ^ 1 << rng.randrange(8)])) for place in rng.sample(used, 150)]
    for place, content in [*flips, *((place, bytes(4096)) for place in range(0, len(whole), 4096))]:
        (tmp_path / "state.db").write_bytes(whole[:place] + content + whole[place + len(content) :])
        try:
            assert read_result(tmp_path / "state.db") == expected
        except FedshotError:
            refused += 1
    assert refused > 100


def flip_a_bit(store, table, column):
    (content,), *_ = store.run(f"SELECT {column} FROM fedshot_{table} ORDER BY length({column}) DESC")
    changed = content[:-3] + bytes([content[-3] ^ 1]) + content[-2:]
    store.run(f"UPDATE fedshot_{table} SET {column} = ? WHERE {column} = ?", changed, content)


@pytest.mark.parametrize(
    "damage",
    [
        ("study", "head"),
        ("plans", "plan"),
        ("signals", "workers"),
        ("signals", "payloads"),
        ("records", "content"),
        "DELETE FROM fedshot_study",
        "DELETE FROM fedshot_plans",
        "DELETE FROM fedshot_signals WHERE start = 1",
        "DELETE FROM fedshot_signals WHERE start = 50",
        "DELETE FROM fedshot_records",
    ],
    ids=str,
)
def test_damage_to_any_table_is_refused(aggregator, state, damage):
    plan, _ = fill(aggregator, state, close=True, keep_signals=True)
    with closing(open_store(state)) as store, store.transaction():
        store.run(damage) if isinstance(damage, str) else flip_a_bit(store, *damage)
    with pytest.raises(InputError, match="is damaged"):
        read_result(state)
    with pytest.raises(InputError, match="is damaged"):
        aggregator(plan, state)


def test_damage_that_is_found_while_serving_stops_acknowledgements(aggregator, postgres):
    address = aggregator(PLAN, state := postgres.new_database()).address
    outcomes_of(address, part(SIGNALS, 0, 100))
    with closing(open_store(state)) as store, store.transaction():
        flip_a_bit(store, "signals", "payloads")
    stub = stub_of(address)
    assert refusal(stub.GetResult, pb.GetResultRequest())[0] == "UNAVAILABLE"
    assert refusal(stub.Submit, requests_of(SIGNALS)[100])[0] == "UNAVAILABLE"
    with Client(address) as client:
        wait_for(lambda: not client.is_healthy())


def replace_with_a_copy(state):
    shutil.copy(state, "copy")
    Path("copy").replace(state)


@pytest.mark.parametrize(
    ("mishap", "rescued"),
    [
        (lambda state: state.rename("moved.db"), "moved.db"),
        (lambda state: state.parent.rename("moved"), "moved/state.db"),
        (lambda state: Path(f"{state}-wal").unlink(), "folder/state.db"),
        (lambda state: state.unlink(), None),
        (lambda state: shutil.rmtree(state.parent), None),
        (replace_with_a_copy, None),
    ],
    ids=["moved", "folder moved", "log removed", "removed", "folder removed", "replaced"],
)
def test_a_file_that_goes_while_serving_stops_acknowledgements(serve, tmp_path, monkeypatch, mishap, rescued):
    served = serve(PLAN_FILE, state=tmp_path / "folder/state.db")
    outcomes_of(served.address, SIGNALS)
    monkeypatch.chdir(tmp_path)
    mishap(served.state)
    for request in [*requests_of(make_signals(PLAN, [b"late"])), requests_of(SIGNALS)[0]]:
        assert refusal(stub_of(served.address).Submit, request)[0] == "UNAVAILABLE"
    with Client(served.address) as client:
        wait_for(lambda: not client.is_healthy())
    assert "was moved, removed or replaced" in served.log
    served.kill()
    if rescued:
        assert as_json(read_result(rescued)) == EXPECTED


def test_a_file_that_is_put_back_serves_again(aggregator, tmp_path):
    address = aggregator(PLAN, state := tmp_path / "state.db").address
    state.rename(tmp_path / "away.db")
    with Client(address) as client:
        wait_for(lambda: not client.is_healthy())
        (tmp_path / "away.db").rename(state)
        wait_for(client.is_healthy)
        client.submit_batch(SIGNALS)
    assert as_json(read_result(state)) == EXPECTED
    subprocess.run(["cp", state, tmp_path / "copy.db"], check=True)
    with pytest.raises(InputError, match="without"):
        read_result(tmp_path / "copy.db")


@pytest.mark.parametrize("batches", [1, 12])  # the log of the second has been merged into the database
def test_a_database_that_is_copied_without_its_log_is_refused(serve, aggregator, tmp_path, batches):
    served, copy = serve(PLAN_FILE), tmp_path / "copy.db"
    for batch in range(batches):
        ids = [b"%060d" % (9000 * batch + number) for number in range(9000)]
        outcomes_of(served.address, Signals(SIGNALS.plan, SIGNALS.bits, ids, SIGNALS.payloads * 3))
    served.kill()
    shutil.copy(served.state, copy)
    assert (copy.stat().st_size > 1 << 20) == (batches > 1)
    for attempt in (read_result, lambda state: aggregator(PLAN, state)):
        with pytest.raises(InputError, match=r"without copy\.db-wal"):
            attempt(copy)
    shutil.copy(f"{served.state}-wal", f"{copy}-wal")
    assert read_result(copy).workers == 9000 * batches

    served.state.unlink()
    with pytest.raises(InputError, match="is missing, but its log is here"):
        aggregator(PLAN, served.state)


@pytest.mark.parametrize("withdrawn", [0, 1])  # a withdrawal wipes the log, and starts another
def test_a_log_that_is_cut_is_refused(serve, aggregator, tmp_path, withdrawn):
    served, copy = serve(PLAN_FILE), tmp_path / "copy.db"
    with Client(served.address) as client:
        client.submit_batch(part(SIGNALS, 0, 100))
        if withdrawn:
            client.withdraw("w0")
        client.submit_batch(part(SIGNALS, 100, 3000))
    served.kill()
    shutil.copy(served.state, copy)
    log = Path(f"{served.state}-wal").read_bytes()
    for kept in (10, 32 + 24 + 4096, len(log.rstrip(b"\0")) - 4000):  # the second ends with a whole commit
        Path(f"{copy}-wal").write_bytes(log[:kept])
        for attempt in (read_result, lambda state: aggregator(PLAN, state)):
            with pytest.raises(InputError, match=r"copy\.db-wal.* is cut short"):
                attempt(copy)
    Path(f"{copy}-wal").write_bytes(log)
    assert read_result(copy).workers == 3000 - withdrawn


def test_a_backup_is_whole_while_serving_after_a_kill_and_after_a_stop(
    serve, aggregator, tmp_path, monkeypatch
):
    manual = (Path(__file__).parents[2] / "docs/service.md").read_text("utf-8")
    [statement] = re.findall(r'^sqlite3 study\.db "(VACUUM .*)"', manual, re.MULTILINE)
    served = serve(plan_file(tmp_path, PLAN))
    outcomes_of(served.address, SIGNALS)
    monkeypatch.chdir(tmp_path)

    def as_in_the_manual():
        with closing(sqlite3.connect(served.state)) as database:
            database.execute(statement)

    def with_the_backup_api():
        with (
            closing(sqlite3.connect(served.state)) as source,
            closing(sqlite3.connect("backup.db")) as target,
        ):
            source.backup(target)

    def check(back_up):
        back_up()
        with aggregator(PLAN, "backup.db") as restored:
            assert as_json(restored.result()) == EXPECTED
        Path("backup.db").unlink()

    check(as_in_the_manual)
    check(with_the_backup_api)
    served.kill()
    check(as_in_the_manual)  # which also merges the log, and removes it
    served.start().stop()
    check(lambda: shutil.copy(served.state, "backup.db"))
