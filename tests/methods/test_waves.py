"""Waves in memory. The same situations through a real aggregator are among the service's tests."""

from itertools import pairwise

import numpy as np
import pytest

from fedshot import limits
from fedshot.errors import InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.methods import build_estimator
from fedshot.protocol.estimator import Wave
from fedshot.protocol.schedule import is_due, next_estimator
from fedshot.protocol.tally import Tally
from fedshot.results.decoding import decode_result
from made_up import (
    FAMILIES,
    answered,
    distance,
    errors_are_as_stated,
    fitted,
    keys_of,
    kinds,
    made_up_plan,
    made_up_rows,
    waves_of,
)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("workers", "d", "n", "bits"), [(6000, 3, 1, None), (3000, 10, 4, 160), (25, 4, 200, None)]
)
@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_waves_match_the_pooled_fit(family, workers, d, n, bits, ridge):
    plan = made_up_plan(family, workers, d, n, method="waves", bits=bits, ridge=ridge)
    rows = made_up_rows(family, workers, 1, d, n)
    result = fitted(plan, rows)
    assert result.reliable, result.findings
    assert result.workers == workers
    assert distance(result, plan, rows) < 0.5
    assert errors_are_as_stated(result, pooled_fit(plan, rows)[1])
    assert result.widening < 1.3


@pytest.mark.parametrize("expected", [600, 60_000])
def test_the_expected_number_of_workers_may_be_wrong_tenfold(expected):
    plan, rows = made_up_plan("logistic", expected, method="waves"), made_up_rows("logistic", 6000, 2)
    result = fitted(plan, rows)
    assert result.reliable
    assert distance(result, plan, rows) < 0.5
    assert ("missing-workers" in kinds(result, fatal=False)) == (expected > 6000)


def published(waves):
    """The number of signals behind each new centre."""
    counts = np.cumsum([wave.tally.workers for wave in waves])
    moved = [a.plan.settings["centre"] != b.plan.settings["centre"] for a, b in pairwise(waves)]
    return counts[:-1][moved]


@pytest.mark.parametrize(("workers", "n"), [(30, 50), (300, 1)])
def test_each_published_centre_rests_on_at_least_five_new_workers(workers, n):
    for seed in range(5):
        rows = made_up_rows("poisson", workers, seed, n=n)
        waves = waves_of(made_up_plan("poisson", workers, n=n, method="waves"), rows, keys_of(rows, seed))
        assert len(published(waves)) > 1
        assert np.diff(published(waves), prepend=0).min() >= 5


def test_sites_may_be_taken_in_turn():
    rows = made_up_rows("poisson", 8, 3, n=100)
    waves = waves_of(made_up_plan("poisson", 8, n=100, method="waves", in_turn=True), rows, keys_of(rows))
    assert np.diff(published(waves), prepend=0).min() == 1


def answer(estimator, rows, keys, workers):
    return answered(estimator, rows.select(workers), keys[workers]).tally


def until_all_are_admitted(plan):
    """Plans that nobody answers."""
    waves = [Wave(build_estimator(plan), Tally.empty())]
    while waves[-1].plan.admit < 1:
        waves.append(Wave(next_estimator(waves), Tally.empty()))
    return waves


def test_late_signals_count_with_the_plan_that_they_answer():
    plan, rows = made_up_plan("logistic", 8000, method="waves"), made_up_rows("logistic", 8000, 4)
    keys, sent, waves, late = keys_of(rows), np.zeros(8000, bool), [], []
    while not sent.all():
        estimator = next_estimator(waves) if waves else build_estimator(plan)
        admitted = np.flatnonzero(estimator.plan.admits(keys) & ~sent)
        sent[admitted] = True
        waves.append(Wave(estimator, answer(estimator, rows, keys, admitted[::2])))
        late.append(answer(estimator, rows, keys, admitted[1::2]))
    result = decode_result(
        [Wave(wave.estimator, wave.tally + more) for wave, more in zip(waves, late, strict=True)]
    )
    assert result.workers == 8000
    assert result.reliable
    assert distance(result, plan, rows) < 0.5


def trickle(plan, rows, order):
    """Workers come so slowly that every plan has been published before most of them ask."""
    keys, waves = keys_of(rows), until_all_are_admitted(plan)
    for workers in np.array_split(order, 400):
        estimator = waves[-1].estimator
        waves[-1] = Wave(estimator, waves[-1].tally + answer(estimator, rows, keys, workers))
        if is_due(estimator, [wave.workers for wave in waves], 0):
            waves.append(Wave(next_estimator(waves), Tally.empty()))
    return decode_result(waves)


@pytest.mark.parametrize("family", ["logistic", "poisson"])
@pytest.mark.parametrize("sort", [False, True])
def test_a_slow_fleet_that_never_waits_is_still_recentred(family, sort):
    plan, rows = made_up_plan(family, 6000, method="waves"), made_up_rows(family, 6000, 5)
    result = trickle(plan, rows, np.argsort(rows.x[:, 1]) if sort else np.arange(6000))
    assert result.reliable
    assert distance(result, plan, rows) < (1.0 if sort else 0.5)


def test_a_fleet_that_all_answers_the_first_centre_is_not_called_reliable():
    plan, rows = made_up_plan("poisson", 20_000, method="waves"), made_up_rows("poisson", 20_000, 6)
    result = decode_result([answered(build_estimator(plan), rows, keys_of(rows))])
    assert distance(result, plan, rows) > 1.5
    assert "no-convergence" in kinds(result)


def test_a_wave_ends_only_after_a_quiet_spell():
    estimator = build_estimator(made_up_plan("logistic", 100_000, method="waves", patience=2))
    expected = round(estimator.plan.admit * 100_000)
    assert not is_due(estimator, [10 * expected], 0)
    assert is_due(estimator, [expected], 0.3)
    assert not is_due(estimator, [expected // 2], 1.9)
    assert is_due(estimator, [0], 2)


def test_the_largest_fleet_leaves_plans_to_spare():
    waves = until_all_are_admitted(made_up_plan("logistic", limits.MAX_WORKERS, method="waves"))
    assert len(waves) < limits.MAX_PLANS / 4


@pytest.mark.parametrize(("keys", "cause"), [({"downlink": False}, "downlink"), ({"bits": 12}, "smallest")])
def test_a_study_that_waves_cannot_serve_is_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        made_up_plan("logistic", 1000, method="waves", **keys)
