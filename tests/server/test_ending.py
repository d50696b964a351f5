"""Closing erases a study's signals, but not while a better result could come of them."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from calls import (
    as_json,
    drafted,
    edited,
    exact_plan,
    make_signals,
    offline_result,
    outcomes_of,
    part,
    plan_file,
    stub_of,
    table,
)
from fedshot.errors import FedshotError, InputError
from fedshot.protocol.noise import worker_keys
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_server import read_result
from fedshot_worker import Client, Fleet
from harness import error_line, run, run_json, wait_for

PAST, FUTURE = datetime(2020, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("keep_signals", [False, True])
def test_closing_erases_signals_from_every_file(aggregator, state, found_in_files, keep_signals):
    plan = drafted(table(100), method="average", bits=96, keep_signals=keep_signals)
    signals = make_signals(plan, 3000)
    with Client(aggregator(plan, state).address) as client:
        for first in range(0, 1000, 10):
            client.submit_batch(part(signals, first, first + 10))
        client.submit_batch(part(signals, 1000, 3000))
        sample = signals.table[::30]
        assert found_in_files(sample) > 30
        client.close_study(force=True)
        assert bool(found_in_files(sample)) == keep_signals
        assert as_json(client.result()) == offline_result(plan, signals)
        assert set(client.submit_batch(signals)[0]) == {pb.ALREADY_COUNTED}


def test_close_asks_for_force_and_leaves_the_study_open(aggregator):
    plan = exact_plan()
    address, signals = aggregator(plan).address, make_signals(plan, 3)
    with Client(address) as client, pytest.raises(FedshotError, match=r"no signal has arrived.*--force"):
        client.close_study()
    assert outcomes_of(address, part(signals, 0, 1)) == [pb.COUNTED]
    assert "not reliable" in error_line("close", "--server", address, status=1)
    assert outcomes_of(address, part(signals, 1, 2)) == [pb.COUNTED]
    assert run_json("close", "--force", "--server", address)["closed"]
    assert outcomes_of(address, part(signals, 2, 3)) == [pb.CLOSED]
    with Client(address) as client:
        assert client.close_study().workers == 2, "closing again needs no force"


def test_the_status_tells_a_held_study_from_one_that_is_closed_for_good(aggregator):
    served = aggregator(plan := exact_plan(close_after=2))
    outcomes_of(served.address, make_signals(plan, 2))
    assert served.wait_until_closed(30)
    shown = run("status", "--server", served.address)
    assert shown.stdout.startswith("held: 2 ")
    assert "open it again" in shown.stderr
    assert run("close", "--force", "--server", served.address).stdout.startswith("closed: 2 ")


def test_a_count_that_ends_a_study_too_early_can_be_raised(aggregator, state, found_in_files):
    plan = exact_plan(close_after=2)
    served, signals = aggregator(plan, state), make_signals(plan, 200)
    assert outcomes_of(served.address, signals).count(pb.COUNTED) == 2
    assert served.wait_until_closed(30)
    assert not served.result().reliable
    assert found_in_files(signals.table[:2]) == 2
    served.stop()

    served = aggregator(edited(plan, close_after=200), state)
    assert outcomes_of(served.address, signals).count(pb.COUNTED) == 198
    assert served.wait_until_closed(30)
    assert served.result().reliable
    assert as_json(served.result()) == offline_result(plan, signals)
    assert found_in_files(signals.table) == 0


def test_a_withdrawal_opens_a_study_that_its_count_had_closed(aggregator):
    plan = exact_plan(close_after=2)
    served = aggregator(plan)
    outcomes_of(served.address, make_signals(plan, 2))
    assert served.wait_until_closed(30)
    with Client(served.address) as client:
        with pytest.raises(FedshotError, match="--force"):
            client.close_study()
        assert not client.withdraw("w0").closed
        wait_for(lambda: not served.wait_until_closed(0))
        assert outcomes_of(served.address, make_signals(plan, 1, seed=1)) == [pb.COUNTED]
        assert served.wait_until_closed(30)


def test_those_who_wait_for_a_held_study_get_its_result(serve, tmp_path):
    plan = exact_plan(close_after=2)
    served = serve(plan_file(tmp_path, plan), "--exit-on-close", "--json", "--linger", 600)
    outcomes_of(served.address, make_signals(plan, 2))
    result = run_json("result", "--wait", "--server", served.address)
    assert (result["workers"], result["reliable"]) == (2, False)
    assert json.loads(served.process.stdout.readline()) == result
    wait_for(lambda: "signals_erased=false" in served.log)


def test_a_deadline_that_finds_a_poor_result_can_be_moved(aggregator, state):
    plan = exact_plan(deadline=FUTURE)
    served, signals = aggregator(plan, state), make_signals(plan, 200)
    outcomes_of(served.address, part(signals, 0, 2))
    served.stop()
    soon = datetime.now(UTC) + timedelta(seconds=1)
    served = aggregator(edited(plan, deadline=soon), state, force=True)
    assert served.wait_until_closed(30)
    assert outcomes_of(served.address, part(signals, 2, 3)) == [pb.CLOSED]
    with Client(served.address) as client:
        assert client.withdraw("w0").closed
    served.stop()
    assert outcomes_of(aggregator(plan, state).address, part(signals, 1, 200)).count(pb.COUNTED) == 198
    assert as_json(read_result(state)) == offline_result(plan, part(signals, 1, 200))


def test_a_deadline_that_has_passed_asks_for_force(aggregator, tmp_path):
    state, late = tmp_path / "state.db", exact_plan(deadline=PAST)
    line = error_line(
        "serve", plan_file(tmp_path, late), "--state", state, "--listen", "127.0.0.1:0", status=2
    )
    assert "has passed" in line
    assert "--force" in line
    with aggregator(plan := edited(late, deadline=FUTURE), state) as served:
        assert served.plan.data == plan.data, "the refusal started no study"
    with pytest.raises(InputError, match="has passed"):
        aggregator(late, state)
    assert aggregator(late, state, force=True).wait_until_closed(30)


@pytest.mark.parametrize("slip", [{"deadline": PAST}, {"close_after": 20}])
def test_a_study_that_is_over_when_it_is_served_keeps_even_reliable_signals(aggregator, state, slip):
    plan = exact_plan()
    signals = make_signals(plan, 201)
    with aggregator(plan, state) as served:
        outcomes_of(served.address, part(signals, 0, 200))
    for force in (True, False):  # a restart needs no force
        with aggregator(edited(plan, **slip), state, force=force) as served:
            assert served.wait_until_closed(30)
            assert served.result().reliable
    assert outcomes_of(aggregator(plan, state).address, signals)[200] == pb.COUNTED


@pytest.mark.parametrize(
    "edit", [{"deadline": FUTURE}, {"patience": 9.0}, {"close_after": 900}, {"keep_signals": True}], ids=min
)
def test_an_edited_study_is_the_same_one_to_its_workers(aggregator, tmp_path, edit):
    plan, state = drafted(table(300), method="average", epsilon=2), tmp_path / "state.db"
    with aggregator(plan, state) as served:
        Fleet(table(300), served.address, part=(0, 2)).send(relay=True)
    address = aggregator(edited(plan, **edit), state).address
    assert stub_of(address).GetPlan(pb.GetPlanRequest()).plan == plan.data
    receipt = Fleet(table(300), address).send(relay=True)  # new noise would be a conflict
    assert (receipt.already_counted, receipt.counted) == (150, 150)


def test_an_edited_patience_paces_the_waves_of_every_replica(aggregator, postgres):
    plan, state = drafted(table(1000), method="waves", patience=1e6), postgres.new_database()
    first = aggregator(plan, state)
    aggregator(edited(plan, patience=0.01), state).stop()
    ids = [b"w%d" % number for number in range(100)]
    with Client(first.address) as client:
        client.status()
        later, _ = client.plan(ids[plan.noise(worker_keys(ids)).turns().argmax()])
    assert later.wave > 0
    assert later.study == plan.study


def test_keep_signals_can_be_turned_on_before_closing_and_off_after(aggregator, state, found_in_files):
    plan = exact_plan()
    signals = make_signals(plan, 200)
    with aggregator(plan, state) as served:
        outcomes_of(served.address, signals)
    with aggregator(edited(plan, keep_signals=True), state) as served, Client(served.address) as client:
        client.close_study()
    assert found_in_files(signals.table) > 100
    assert aggregator(plan, state).wait_until_closed(30)
    assert found_in_files(signals.table) == 0
    assert as_json(read_result(state)) == offline_result(plan, signals)
