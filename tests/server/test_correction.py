"""Withdrawing a signal, and studies that list their sites."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from calls import (
    PLAN,
    PLAN_FILE,
    Recorder,
    as_json,
    drafted,
    exact_plan,
    make_signals,
    offline_result,
    outcomes_of,
    part,
    plan_with,
    refusal,
    requests_of,
    stub_of,
    table,
)
from fedshot.api import with_pooled
from fedshot.errors import FedshotError
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.wire import Signals
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker import Client, Fleet, send
from harness import error_line, run, run_json, wait_for

SIGNALS = make_signals(PLAN, 100)
FIRST, REST = part(SIGNALS, 0, 1), part(SIGNALS, 1, 100)
CORRECTED = make_signals(PLAN, [b"w0"], seed=1)


def together(first, second):
    return Signals(first.plan, first.bits, first.ids + second.ids, first.payloads + second.payloads)


def test_a_withdrawal_outlives_a_kill_and_only_another_signal_takes_its_place(serve, state):
    served = serve(PLAN_FILE, state=state)
    outcomes_of(served.address, SIGNALS)
    assert run_json("withdraw", "w0", "--server", served.address)["workers"] == 99
    served.kill()
    with Client(served.start().address) as client:
        assert as_json(client.result()) == offline_result(PLAN, REST)
        rerun = [pb.CONFLICT] + [pb.ALREADY_COUNTED] * 99
        assert outcomes_of(served.address, SIGNALS) == rerun
        assert outcomes_of(served.address, CORRECTED) == [pb.COUNTED]
        assert outcomes_of(served.address, SIGNALS) == rerun
        assert as_json(client.result()) == offline_result(PLAN, together(REST, CORRECTED))


def test_a_signal_that_was_withdrawn_by_mistake_can_count_again(aggregator):
    address = aggregator().address
    outcomes_of(address, SIGNALS)
    assert "--allow-same" in run("withdraw", "w0", "--server", address).stderr
    assert run_json("withdraw", "w0", "--allow-same", "--server", address)["workers"] == 99
    assert outcomes_of(address, FIRST) == [pb.COUNTED]
    with Client(address) as client:
        assert as_json(client.result()) == offline_result(PLAN, SIGNALS)


def test_a_repeated_withdrawal_spares_the_next_signal(aggregator):
    address = aggregator().address
    stub, request = stub_of(address), pb.WithdrawRequest(worker="w0", request=7)
    outcomes_of(address, SIGNALS)
    for repeat in (request, request, pb.WithdrawRequest(worker="w0")):
        assert stub.Withdraw(repeat).status.workers == 99
    outcomes_of(address, CORRECTED)
    assert stub.Withdraw(request).status.workers == 100
    assert stub.Withdraw(pb.WithdrawRequest(worker="w0", request=8)).status.workers == 99
    assert outcomes_of(address, together(FIRST, CORRECTED)) == [pb.CONFLICT] * 2


def test_an_unknown_id_or_a_frozen_result_is_refused(aggregator):
    address = aggregator().address
    outcomes_of(address, REST)
    assert "no signal was counted under the id 'w'" in error_line(
        "withdraw", "w", "--server", address, status=1
    )
    assert refusal(stub_of(address).Withdraw, pb.WithdrawRequest())[0] == "INVALID_ARGUMENT"
    with Client(address) as client:
        client.close_study(force=True)
        with pytest.raises(FedshotError, match=r"FAILED_PRECONDITION.*frozen"):
            client.withdraw("w1")
        assert client.status().workers == 99


def test_a_withdrawn_signal_is_in_no_file(aggregator, state, found_in_files):
    plan = drafted(table(100), method="average", bits=96)
    address, signals = aggregator(plan, state).address, make_signals(plan, 3000)
    for first, stop in [(0, 1), *((first, first + 9) for first in range(1, 1000, 9)), (1000, 3000)]:
        outcomes_of(address, part(signals, first, stop))
    chosen = [0, 1, 500, 999, 2000, 2999]
    assert found_in_files(signals.table[chosen]) == len(chosen)
    with Client(address) as client:
        for position in chosen:
            client.withdraw(signals.ids[position].decode())
        assert found_in_files(signals.table[chosen]) == 0
        rest = signals.select(~np.isin(np.arange(3000), chosen))
        assert as_json(client.result()) == offline_result(plan, rest)


@pytest.mark.parametrize("state", ["sqlite"], indirect=True)
def test_a_reader_delays_only_the_erasure_from_the_files(aggregator, state, found_in_files):
    plan = exact_plan()
    address, signals = aggregator(plan, state).address, make_signals(plan, 200)
    outcomes_of(address, part(signals, 0, 100))
    with Client(address) as client, closing(sqlite3.connect(state)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM fedshot_signals")
        assert client.withdraw("w0").workers == 99
        assert set(outcomes_of(address, part(signals, 100, 200))) == {pb.COUNTED}
        assert client.is_healthy()
        assert found_in_files(signals.table[:1]) == 1
    wait_for(lambda: not found_in_files(signals.table[:1]))


def test_every_replica_follows_a_withdrawal(aggregator, postgres):
    state = postgres.new_database()
    first, second = (aggregator(PLAN, state).address for _ in range(2))
    outcomes_of(first, SIGNALS)
    with Client(first) as one, Client(second) as other:
        assert one.result().workers == 100
        other.withdraw("w0")
        assert outcomes_of(first, together(FIRST, CORRECTED)) == [pb.CONFLICT, pb.COUNTED]
        expected = offline_result(PLAN, together(REST, CORRECTED))
        assert as_json(one.result()) == as_json(other.result()) == expected


def test_a_site_that_has_moved_the_centres_of_later_waves_is_replaced(aggregator, tmp_path):
    rng = np.random.default_rng(0)
    x, sites = rng.standard_normal(12_000), np.repeat([f"s{number}" for number in range(20)], 600)
    y = 1.0 * (rng.random(12_000) < 1 / (1 + np.exp(0.5 - x)))
    right = {"x": x, "y": y, "site": sites}
    plan = drafted(right, family="logistic", method="waves", worker_column="site", patience=0.05)
    names = np.unique(sites)
    earliest = names[plan.noise(worker_keys(names.astype("S"))).turns().argmin()]
    wrong = sites == earliest
    address = aggregator(plan).address
    Fleet(right | {"y": np.where(wrong, 1 - y, y)}, address).send(relay=True)
    with Client(address) as client:
        before = client.status().waves
        assert client.withdraw(earliest).waves[0] == before[0] - 1
        corrected = {"x": x[wrong], "y": y[wrong]}
        assert send(corrected, earliest, address, outbox=tmp_path / "corrected").counted == 1
        result = with_pooled(client.result(), plan, Fleet(right, address).job.rows)
    assert result.workers == 20
    for name, pooled in result.pooled.items():
        assert abs(result.estimate[name] - pooled) < 0.3 * result.pooled_std_error[name]


def test_withdrawing_every_signal_leaves_a_study_that_goes_on(aggregator):
    plan = exact_plan()
    address = aggregator(plan).address
    outcomes_of(address, make_signals(plan, 1))
    with Client(address) as client:
        assert (client.withdraw("w0").workers, client.result().estimate) == (0, {})
        outcomes_of(address, later := make_signals(plan, 200, seed=1))
        client.close_study()
        assert as_json(client.result()) == offline_result(plan, later)


def test_only_listed_sites_count_and_the_status_names_who_is_missing(aggregator):
    plan = plan_with(sites=("site1", "site2", "tromsø"), workers=3)
    address = aggregator(plan).address
    stub, signals = stub_of(address), make_signals(plan, [b"site2", b"Site2", b"x" * 65])
    assert outcomes_of(address, signals) == [pb.COUNTED, pb.UNLISTED, pb.BAD_ID]
    for call, request in [
        (stub.Submit, requests_of(signals)[1]),
        (stub.GetPlan, pb.GetPlanRequest(worker="a")),
    ]:
        status, message = refusal(call, request)
        assert (status, message.partition(":")[0]) == ("FAILED_PRECONDITION", "UNLISTED")
    assert stub.GetPlan(pb.GetPlanRequest(worker="tromsø")).plan == plan.data
    assert run("status", "--server", address).stdout.endswith("missing: site1, tromsø\n")
    with Client(address) as client:
        assert client.withdraw("site2").missing == ["site1", "site2", "tromsø"]


def test_unlisted_workers_send_nothing_and_do_not_stop_their_fleet_in_waves(aggregator):
    rows, sites = table(1000) | {"id": [f"s{row % 100}" for row in range(1000)]}, range(0, 100, 2)
    plan = drafted(rows, method="waves", worker_column="id", patience=0.1, sites=[f"s{n}" for n in sites])
    address = aggregator(plan).address
    receipt = Fleet(rows, address).send()
    assert (receipt.counted, receipt.refused) == (50, 50)
    assert {refusal.outcome for refusal in receipt.refusals} == {"UNLISTED"}
    with Recorder(address) as recorder, pytest.raises(FedshotError, match="UNLISTED"):
        send(table(10), "s1", recorder.address)
    assert not any(recorder.messages())
