"""What every method promises, with every family and uplink, whatever it computes.

The cases come from the tables of families, methods and uplinks, so a new line in one of them is tested here.
"""

import functools
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest

from fedshot import models
from fedshot.errors import InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.methods import METHOD_NAMES, METHODS, build_estimator
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import encode_rows, find_faults, tally_payloads
from fedshot.protocol.tally import Tally
from fedshot.results.decoding import decode_result
from fedshot.results.rounds import next_plan
from fedshot.simulation import SyntheticFleet
from fedshot.uplinks import UPLINKS
from fedshot_server import Aggregator
from fedshot_worker import Fleet
from made_up import (
    FAMILIES,
    answered,
    contents,
    keys_of,
    kinds,
    made_up_plan,
    made_up_rows,
    numbers,
    rows_of,
    simulated,
    waves_of,
)

D = 2
# (workers, rows each), and the keys of the study that ask for the uplink. Privacy takes many workers.
SHAPES = {"one-row": (3000, 1), "few-rows": (600, 5), "many-rows": (150, 300), "sites": (30, 1000)}
STUDIES = {
    (): (SHAPES, {}),
    ("epsilon",): ({"one-row": (40_000, 1), "many-rows": (3000, 60)}, {"epsilon": 6.0}),
}


class Case(NamedTuple):
    method: str
    family: str
    uplink: tuple
    shape: str

    def __str__(self):
        return "-".join([self.method, self.family, *self.uplink, self.shape])

    @property
    def size(self):
        return STUDIES[self.uplink][0][self.shape]

    def plan(self, **keys):
        workers, n = self.size
        return made_up_plan(self.family, workers, D, n, method=self.method, **STUDIES[self.uplink][1] | keys)

    def rows(self):
        workers, n = self.size
        return made_up_rows(self.family, workers, 0, D, n)


CASES = [
    Case(method, family, uplink, shape)
    for method, family, uplink in product(METHOD_NAMES, FAMILIES, UPLINKS)
    for shape in STUDIES[uplink][0]
]


def parts_of(case):
    estimator = build_estimator(case.plan())
    return estimator.method, type(estimator.uplink)


@functools.cache
def waves_in(case):
    rows = case.rows()
    return waves_of(case.plan(), rows, keys_of(rows))


def signals_of(case, workers=300):
    """Some workers' answers to the study's last plan."""
    estimator, rows = waves_in(case)[-1].estimator, case.rows().span(0, workers)
    return estimator, rows, keys_of(rows)


def seeded(keys):
    return Noise.seeded(1, keys)


every_case = pytest.mark.parametrize("case", CASES, ids=str)
# For what does not depend on the loss: one case for each row of the table under each uplink.
every_combination = pytest.mark.parametrize(
    "case", {parts_of(case): case for case in CASES}.values(), ids=str
)


def test_the_cases_reach_every_family_method_and_uplink():
    built_in = {
        name for name, model in models.FAMILIES.items() if model.__module__.startswith(models.__name__)
    }
    assert set(FAMILIES) == built_in
    methods, uplinks = zip(*map(parts_of, CASES), strict=True)
    later = [build_estimator(next_plan(case.plan(), decode_result(waves_in(case)))) for case in CASES[:4]]
    assert {*methods, *(estimator.method for estimator in later)} == set(METHODS)
    assert set(uplinks) == set(UPLINKS.values())


@every_case
def test_every_worker_sends_one_valid_signal_within_the_budget(case):
    estimator, rows, keys = signals_of(case)
    payloads, budget = encode_rows(estimator, rows, keys), estimator.plan.bits
    assert not np.unpackbits(payloads, axis=1)[:, budget:].any()
    assert payloads.shape[1] <= -(-budget // 8)
    assert not find_faults(estimator, payloads).any()
    assert sum(wave.workers for wave in waves_in(case)) == case.size[0]


@every_case
def test_the_estimate_is_within_its_own_errors_of_the_pooled_fit(case):
    """Three kinds of case are known to be weak. They must say so, and must still be near."""
    result, (pooled, pooled_errors) = decode_result(waves_in(case)), pooled_fit(case.plan(), case.rows())
    gaps, errors = np.abs(numbers(result.estimate) - pooled), numbers(result.std_error)
    if "local-bias" in kinds(result):  # a mean of fits on n rows, each clipped to the box
        assert case.method in ("average", "one-bit")
        assert (gaps < 3.5 * errors + 0.7 / case.size[1] ** 0.5).all()
    elif case[:3] == ("surrogate", "poisson", ("epsilon",)):  # exp needs a high degree, which is noisy
        assert not result.reliable
        assert (gaps < 0.1).all()
    elif case[:2] == ("mre-c", "poisson") and not result.reliable:  # too few workers for a fine enough tree
        assert kinds(result) <= {"no-convergence", "flat"}
        assert case.size[1] < 10
        assert (gaps < 3.5 * errors).all()
    else:
        assert result.reliable, result.findings
        assert (gaps < 3.5 * errors).all()
        assert (errors > 0.7 * pooled_errors).all()
        assert result.widening == pytest.approx((errors / pooled_errors).max(), rel=0.5)
        assert result.widening > 1.1 or (gaps < pooled_errors).all()


@every_case
def test_a_second_round_is_one_plan_that_reaches_the_pooled_fit(case):
    rows, first = case.rows(), decode_result(waves_in(case))
    plan = next_plan(case.plan(), first)
    result, (pooled, errors) = decode_result(waves_of(plan, rows, keys_of(rows))), pooled_fit(plan, rows)
    gaps = np.abs(numbers(result.estimate) - pooled)
    assert (result.round, plan.has_waves) == (2, False)
    assert (gaps < 3.5 * numbers(result.std_error)).all() or not result.reliable
    if first.reliable and not case.uplink:
        assert result.reliable, result.findings
        assert (gaps < 0.5 * errors).all()


@every_case
def test_a_worker_alone_sends_the_same_bytes_as_in_a_batch(case):
    estimator, whole, keys = signals_of(case, workers=12)
    n = case.size[1]
    counts = np.random.default_rng(0).choice([1, (n + 1) // 2, n], 12)
    kept = (np.arange(n) < counts[:, None]).ravel()
    rows = rows_of(whole.x[kept], whole.columns["response"][kept], counts)
    together = encode_rows(estimator, rows, keys, seeded)
    for worker in range(12):
        alone = encode_rows(estimator, rows.select(np.array([worker])), keys[[worker]], seeded)
        assert alone.tobytes() == together[worker].tobytes()


@every_combination
def test_a_budget_is_kept_or_refused_with_the_smallest_that_works(case):
    def smallest_budget():
        try:
            return case.plan(bits=1).bits
        except InputError as refusal:
            return int(str(refusal).split("smallest that works is ")[1])

    smallest, rows = smallest_budget(), case.rows().span(0, 400)
    if smallest > 1:
        with pytest.raises(InputError, match=f"smallest that works is {smallest}"):
            case.plan(bits=smallest - 1)
    for bits in smallest + np.array([0, 1, 2, 3, 5, 8, 11, 60, 1000]):
        result = decode_result(waves_of(case.plan(bits=int(bits)), rows, keys_of(rows)))
        assert result.max_payload_bits <= bits
        assert np.isfinite(numbers(result.estimate)).all()


@every_combination
def test_order_and_merging_change_nothing(case):
    estimator, rows, keys = signals_of(case)
    payloads = encode_rows(estimator, rows, keys)
    whole = tally_payloads(estimator, payloads, keys)
    parts = np.split(np.random.default_rng(1).permutation(len(keys)), [1, 2, 9, len(keys) // 2])
    tallies = [tally_payloads(estimator, payloads[part], keys[part]) for part in parts]
    for merged in Tally.merge(tallies), sum(tallies[::-1], Tally.empty()):
        assert contents(merged) == contents(whole)
        results = [decode_result([*waves_in(case)[:-1], Wave(estimator, tally)]) for tally in (merged, whole)]
        assert results[0] == results[1]


@every_combination
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_few_rows_give_a_finite_result_that_is_not_called_reliable(case, workers):
    rows = made_up_rows(case.family, workers, 0, D)
    result = decode_result([answered(build_estimator(case.plan()), rows, keys_of(rows))])
    assert np.isfinite([*result.estimate.values(), *(result.std_error or {}).values()]).all()
    assert "too-few-signals" in kinds(result)


@every_combination
def test_a_plan_with_other_settings_is_refused(case):
    plan, (workers, n) = case.plan(), case.size
    wider = made_up_plan(case.family, workers, D + 1, n, method=case.method, **STUDIES[case.uplink][1])
    for settings in ({}, {**plan.settings, "surprise": 1}, wider.settings):
        with pytest.raises(InputError, match="not a valid plan"):
            build_estimator(Plan.from_bytes(plan.changed(settings=settings).data))


@pytest.mark.parametrize("method", METHOD_NAMES)
@pytest.mark.parametrize("shape", SHAPES)
def test_synthetic_workers_and_a_table_of_their_rows_agree(method, shape):
    fleet = SyntheticFleet("logistic", *SHAPES[shape])
    waves = simulated(fleet, method=method)
    from_table = waves_of(waves[0].plan, fleet.rows(0, fleet.m), fleet.keys(0, fleet.m))
    assert [contents(wave.tally) for wave in from_table] == [contents(wave.tally) for wave in waves]


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_the_grpc_path_and_the_simulator_agree(method, tmp_path):
    fleet = SyntheticFleet("logistic", 600, n=5, d=3, seed=1)
    waves, rows = simulated(fleet, method=method, bits=400, patience=0.3), fleet.rows(0, fleet.m)
    ids = np.repeat(fleet.ids(0, fleet.m), fleet.n).astype(str)
    table = {
        "id": ids,
        "y": rows.columns["response"],
        **dict(zip(fleet.formula.names, rows.x.T, strict=True)),
    }
    with Aggregator(waves[0].plan, tmp_path / "state.db", "127.0.0.1:0") as aggregator:
        Fleet(table, aggregator.address, worker_column="id").send(processes=1).raise_if_refused()
        served = aggregator.result()
    expected = decode_result(waves)
    assert served.workers == fleet.m
    if len(waves) == 1:
        assert served.estimate == expected.estimate
        assert served.std_error == expected.std_error
    else:  # which wave a worker answers depends on when it asks
        for name, value in expected.estimate.items():
            assert served.estimate[name] == pytest.approx(value, abs=0.5 * expected.std_error[name])
