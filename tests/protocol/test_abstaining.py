"""Workers that cannot answer say so inside their bits, and the verdict weighs them."""

import numpy as np
import pandas as pd
import pytest

import fedshot
from calls import FIXTURES
from fedshot.study.file import write_study
from fedshot_server import combine
from fedshot_worker import Client, Fleet, encode
from harness import error_line, run
from made_up import kinds, numbers

DEVICES, FORMULA = pd.read_csv(FIXTURES / "faults" / "devices.csv.gz"), "drain ~ temp + tx + model"
METHODS = [{}, {"method": "waves"}, {"method": "mre-c"}, {"family": "huber", "downlink": False}]


def study_up_to(highest, **keys):
    keys |= {"worker_column": "id", "columns.drain.range": [0, float(highest)]}
    return fedshot.draft_study(DEVICES, FORMULA, **keys)


@pytest.mark.parametrize("keys", METHODS, ids=str)
def test_those_outside_a_range_are_counted_and_the_others_give_the_fit(keys):
    study, inside = study_up_to(60, **keys), DEVICES[DEVICES.drain.between(0, 60)]
    result = fedshot.fit(study, DEVICES).result
    assert (result.workers, result.rows, result.abstained) == (
        len(inside),
        len(inside),
        len(DEVICES) - len(inside),
    )
    assert result.estimate == pytest.approx(fedshot.fit(study, inside).result.estimate, rel=0.02)
    assert not result.reliable
    assert "missing-workers" not in kinds(result, fatal=False)


def test_many_abstentions_are_fatal_and_a_few_widen_the_intervals():
    assert kinds(fedshot.fit(study_up_to(60), DEVICES).result) == {"abstained"}
    result = fedshot.fit(study_up_to(DEVICES.drain.nlargest(8).min()), DEVICES).compared
    assert (result.reliable, result.abstained) == (True, 7)
    assert "abstained" in kinds(result, fatal=False)
    assert result.widening > 1.1
    assert (abs(numbers(result.estimate) - numbers(result.pooled)) < numbers(result.std_error)).all()


def test_a_served_fleet_in_waves_abstains_like_its_rehearsal(aggregator):
    study = study_up_to(60, method="waves", patience=0.05)
    served = aggregator(fedshot.plan_study(study))
    fleet = Fleet(DEVICES, served.address)
    assert "outside the study's range of 0 to 60" in fleet.note
    assert fleet.send(relay=True).counted == len(DEVICES)
    with Client(served.address) as operator:
        assert operator.result().abstained == fedshot.fit(study, DEVICES).result.abstained


@pytest.mark.parametrize("change", [{"drain": 1e29}, {"model": "Z"}, {"temp": np.nan}], ids=str)
def test_an_abstention_is_as_long_as_an_answer_and_shows_no_row(change):
    plan, rows = fedshot.plan_study(study_up_to(200)), [DEVICES[place : place + 1] for place in range(3)]
    answer = encode(rows[0], "a", plan)
    first, second = (encode(own.assign(**change), id, plan) for own, id in zip(rows[1:], "bc", strict=True))
    assert len(first.payload) == len(answer.payload)
    assert first.payload == second.payload
    result = combine(plan, [answer, first, second])
    assert (result.workers, result.abstained) == (1, 2)


@pytest.mark.parametrize("change", [{"drain": 1e29}, {"model": "Z"}, {"temp": np.nan}], ids=str)
def test_under_an_epsilon_every_worker_answers(change):
    plan = fedshot.plan_study(study_up_to(60, epsilon=2, downlink=False))
    result = combine(plan, [encode(DEVICES[:1].assign(**change), "a", plan)])
    assert (result.workers, result.abstained) == (1, 0)


def test_a_site_and_a_table_in_other_units_are_stopped_instead(tmp_path):
    DEVICES.assign(drain=DEVICES.drain * 1000).to_csv(tmp_path / "rows.csv")
    for keys, command in ({}, "fit"), ({"workers": 5}, "encode"):
        write_study(study_up_to(200, **keys), tmp_path / "study.toml")
        options = ["--study", tmp_path / "study.toml"]
        if command == "encode":
            run("plan", tmp_path / "study.toml", "-o", tmp_path / "plan.json")
            options = ["--plan", tmp_path / "plan.json", "--id", "a", "-o", tmp_path / "a.signal"]
        assert "outside the study's range" in error_line(command, tmp_path / "rows.csv", *options, status=2)
