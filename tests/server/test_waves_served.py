"""Studies with several plans, through the real service. Workers are sorted by their covariate."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedshot
from calls import drafted, edited, plan_file, requests_of, stub_of
from fedshot.api import with_pooled
from fedshot.errors import FedshotError
from fedshot.methods import build_estimator
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import encode_rows
from fedshot.protocol.wire import Signals
from fedshot.v1 import fedshot_pb2 as pb
from fedshot_worker import Client, Fleet
from harness import FLIGHTS, wait_for
from made_up import numbers


def sorted_table(workers):
    rng = np.random.default_rng(0)
    x = np.sort(rng.standard_normal(workers))
    return {"x": x, "y": 1.0 * (rng.random(workers) < 1 / (1 + np.exp(0.5 - x)))}


def waves_plan(columns, **keys):
    return drafted(columns, **{"family": "logistic", "method": "waves", "patience": 0.1} | keys)


def last_in_turn(plan):
    ids = [f"w{number}".encode() for number in range(1000)]
    return ids[plan.noise(worker_keys(ids)).turns().argmax()]


def assert_near_pooled(address, fleet):
    with Client(address) as client:
        status = client.close_study()
        result = with_pooled(client.result(), fleet.plan, fleet.job.rows)
    gaps = [(result.estimate[n] - result.pooled[n]) / result.pooled_std_error[n] for n in result.pooled]
    assert result.workers == len(fleet)
    assert np.count_nonzero(status.waves) > 3
    assert np.sqrt(np.mean(np.square(gaps))) < 1
    assert result.reliable, (result.findings, status.waves)


@pytest.mark.parametrize("expected", [300, 3000, 30_000])
def test_a_fleet_of_any_size_finishes_near_the_pooled_fit(aggregator, expected):
    columns = sorted_table(3000)
    address = aggregator(waves_plan(columns, workers=expected)).address
    fleet = Fleet(columns, address)
    assert fleet.send(relay=True).counted == 3000
    assert fleet.send(relay=True).already_counted == 3000  # each under the plan that it answered
    assert_near_pooled(address, fleet)


def test_a_third_of_the_workers_never_send(aggregator):
    columns = sorted_table(3000)
    address = aggregator(waves_plan(columns)).address
    fleet = Fleet({name: np.delete(values, np.s_[::3]) for name, values in columns.items()}, address)
    stub = stub_of(address)
    gone = [stub.GetPlan.future(pb.GetPlanRequest(worker=f"gone-{number}")) for number in range(1000)]
    fleet.send(relay=True)
    assert {call.code().name for call in gone} == {"OK"}
    assert_near_pooled(address, fleet)


def test_a_fleet_comes_after_an_early_worker_has_used_up_the_waves(aggregator):
    columns = sorted_table(3000)
    served = aggregator(plan := waves_plan(columns, patience=0.01))
    with Client(served.address) as client:
        assert client.plan(last_in_turn(plan))[0].admit == 1
    fleet = Fleet(columns, served.address)
    fleet.send(relay=True)
    assert_near_pooled(served.address, fleet)


@pytest.mark.parametrize("used_up", [False, True])
def test_every_worker_asks_in_the_same_instant(aggregator, used_up):
    columns = sorted_table(1000)
    plan = waves_plan(columns, patience=1)
    # As if an early worker had waited through all the waves alone
    address = aggregator(replace(plan, wave=1, admit=1.0) if used_up else plan).address
    fleet, stub, answers = Fleet(columns, address), stub_of(address), SimpleQueue()
    estimator_of = cache(lambda data: build_estimator(Plan.from_bytes(data)))

    def ask(row):
        call = stub.GetPlan.future(pb.GetPlanRequest(worker=fleet.job.ids[row]))
        call.add_done_callback(lambda call: answers.put((row, call)))

    for row in range(1000):
        ask(row)
    submits = []
    while len(submits) < 1000:
        row, call = answers.get(timeout=60)
        if not call.result().plan:
            ask(row)
            continue
        estimator, own = estimator_of(call.result().plan), fleet.job.select(np.array([row]))
        payload = encode_rows(estimator, own.rows, worker_keys(own.ids)).tobytes()
        signal = Signals(estimator.plan.fingerprint, estimator.layout.bits, own.ids.tolist(), payload)
        submits.append(stub.Submit.future(*requests_of(signal)))
    assert {call.result().outcome for call in submits} == {pb.COUNTED}
    assert_near_pooled(address, fleet)


def test_late_signals_count_under_their_own_plan(aggregator):
    columns = sorted_table(6000)
    served = aggregator(waves_plan(columns))
    slow = Fleet(columns, served.address, part=(0, 2))  # it holds the first plan
    Fleet(columns, served.address, part=(1, 2)).send(relay=True)
    with Client(served.address) as client:
        on_time = client.status().waves[0]
        slow.send(relay=True)
        assert client.status().waves[0] > on_time
    assert_near_pooled(served.address, Fleet(columns, served.address))


def test_a_wait_has_a_length_and_the_wave_ends_while_the_waiter_sleeps(aggregator):
    served = aggregator(plan := waves_plan(sorted_table(1000)))
    last = last_in_turn(plan)
    answer = stub_of(served.address).GetPlan(pb.GetPlanRequest(worker=last))
    assert not answer.plan
    assert 0 < answer.wait_seconds <= plan.study.patience / 2
    wait_for(lambda: served.plan.admits(worker_keys([last]))[0])


def test_closing_releases_those_who_wait(aggregator):
    columns = sorted_table(1000)
    served = aggregator(waves_plan(columns, patience=1000))
    with ThreadPoolExecutor() as pool, Client(served.address) as client:
        sending = pool.submit(Fleet(columns, served.address).send, relay=True)
        wait_for(lambda: client.status().workers)
        counted = client.close_study(force=True).workers
        receipt = sending.result()
    assert (receipt.counted, receipt.refused) == (counted, 1000 - counted)
    assert {refusal.outcome for refusal in receipt.refusals} == {"CLOSED"}


def test_those_who_waited_for_a_held_study_count_once_it_opens_again(aggregator, tmp_path):
    columns, state = sorted_table(1000), tmp_path / "state.db"
    plan = waves_plan(columns, close_after=2)
    with aggregator(plan, state) as served:
        with pytest.raises(FedshotError, match="CLOSED"):
            Fleet(columns, served.address).send(relay=True).raise_if_refused()
        assert served.wait_until_closed(30)
    address = aggregator(edited(plan, close_after=None), state).address
    receipt = Fleet(columns, address).send(relay=True)
    assert (receipt.already_counted, receipt.counted) == (2, 998)


def test_the_aggregator_is_killed_between_waves(serve, state, tmp_path):
    columns = sorted_table(3000)
    served = serve(plan_file(tmp_path, waves_plan(columns, patience=0.3)), state=state)
    fleet = Fleet(columns, served.address)
    with ThreadPoolExecutor() as pool, Client(served.address) as client:
        sending = pool.submit(fleet.send)
        wait_for(lambda: client.status().workers > 50)
        served.kill()
        assert not sending.done()
        served.start()
        assert sending.result().refused == 0
    assert_near_pooled(served.address, fleet)


def test_replicas_share_one_study(serve, postgres, tmp_path):
    columns, state = sorted_table(3000), postgres.new_database()
    replicas = [serve(plan_file(tmp_path, waves_plan(columns)), state=state, start=False) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        addresses = list(pool.map(lambda replica: replica.start().address, replicas))
        fleets = [Fleet(columns, address, part=(index, 2)) for index, address in enumerate(addresses)]
        assert [receipt.counted for receipt in pool.map(Fleet.send, fleets)] == [1500, 1500]
    assert Fleet(columns, addresses[0], part=(1, 2)).send(relay=True).already_counted == 1500
    assert_near_pooled(addresses[0], Fleet(columns, addresses[0]))
    with Client(addresses[0]) as first, Client(addresses[1]) as second:
        assert (first.status(), first.result()) == (second.status(), second.result())


@pytest.mark.parametrize("seed", range(3))
def test_fleets_that_come_one_airport_after_another_are_right_or_flagged(aggregator, seed):
    flights = (
        pd.read_csv(FLIGHTS)
        .dropna()
        .assign(late=lambda rows: rows.arr_delay > 15, id=lambda rows: rows.index)
    )
    keys = {"family": "logistic", "worker_column": "id", "seed": seed, "patience": 0.05}
    study = fedshot.draft_study(flights, "late ~ dep_delay + distance + origin", **keys)
    served = aggregator(fedshot.plan_study(study))
    for _, rows in flights.groupby("origin"):
        Fleet(rows, served.address).send(relay=True)
    result, pooled = served.result(), fedshot.fit(study, flights).compared.pooled
    gaps = np.abs(numbers(result.estimate) - numbers(pooled))
    assert (gaps < 1.5 * numbers(result.std_error)).all() or not result.reliable
