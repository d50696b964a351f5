"""Tables on which a fit goes wrong, or looks as if it might. Each must be right or say what is wrong."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedshot
from fedshot.methods import build_estimator
from fedshot.protocol.estimator import Wave
from fedshot.protocol.tally import Tally
from fedshot.results.decoding import decode_result
from fedshot.study.file import make_study
from made_up import FAMILIES, covers, fitted, kinds, made_up_plan, made_up_rows, numbers, rows_of, truth

GLM = {"linear": sm.families.Gaussian(), "logistic": sm.families.Binomial(), "poisson": sm.families.Poisson()}
SPLITS = [None, "site", "clinic"]  # a fleet, 4 sites and 24 sites


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"x": rng.normal(size=6000), "w": rng.normal(size=6000), "clinic": np.arange(6000) % 24}
    )
    table["site"] = table.clinic % 4
    table["kind"] = rng.choice(["a", "b", "c"], 6000, p=[0.5, 0.4, 0.1])
    table.loc[(table.site == 0) & (table.kind == "c"), "kind"] = "a"
    table["altitude"] = table.site * 100.0
    eta = 0.5 * table.x + 0.4 * (table.kind == "c") - 0.002 * table.altitude
    table["linear"] = eta + rng.normal(size=6000)
    table["logistic"] = (rng.random(6000) < 1 / (1 + np.exp(-eta))) * 1
    table["poisson"] = rng.poisson(np.exp(eta))
    return table


def fit(formula, table, family, split, **keys):
    return fedshot.fit(f"{family} ~ {formula}", table, family=family, worker_column=split, **keys).result


def finding(result, kind):
    assert not result.reliable
    assert np.abs(numbers(result.estimate)).max() < 1e4
    return next(finding.message for finding in result.findings if finding.kind == kind)


@pytest.mark.parametrize("family", GLM)
@pytest.mark.parametrize("split", SPLITS[1:])
def test_a_missing_category_and_a_column_constant_in_each_site_do_no_harm(table, family, split):
    result = fit("x + altitude + C(kind)", table, family, split)
    pooled = smf.glm(f"{family} ~ x + altitude + C(kind)", table, family=GLM[family]).fit(cov_type="HC0")
    assert result.reliable
    assert ((pd.Series(result.estimate) - pooled.params) / pooled.bse).abs().max() < 0.1
    assert result.std_error == pytest.approx(pooled.bse.to_dict(), rel=0.05)


def test_an_offset_is_used(table):
    table["days"] = np.exp(table.w / 2)
    table["poisson"] = np.random.default_rng(1).poisson(table.days * np.exp(0.5 * table.x))
    pooled = smf.glm("poisson ~ x", table, family=GLM["poisson"], offset=np.log(table.days)).fit()
    for split in SPLITS:
        result = fit("x", table, "poisson", split, offset="log(days)")
        assert ((pd.Series(result.estimate) - pooled.params) / pooled.bse).abs().max() < 0.5


@pytest.mark.parametrize("family", GLM)
@pytest.mark.parametrize("split", SPLITS)
def test_collinear_terms_are_named(table, family, split):
    table["twice"] = 2 * table.x + 1
    message = finding(fit("x + w + twice", table, family, split), "collinear")
    assert ": x, twice;" in message


@pytest.mark.parametrize("family", GLM)
@pytest.mark.parametrize("split", SPLITS)
def test_a_constant_column_is_named(table, family, split):
    table["same"] = 3.14159
    assert "same" in finding(fit("x + same", table, family, split), "collinear")


@pytest.mark.parametrize("split", SPLITS)
def test_a_ridge_penalty_settles_collinear_terms(table, split):
    table["twice"] = 2 * table.x + 1
    assert fit("x + twice", table, "logistic", split, ridge=0.01).reliable


@pytest.mark.parametrize("split", SPLITS)
def test_complete_separation_is_named(table, split):
    table["logistic"] = (table.x > 0.3) * 1
    assert "x" in finding(fit("x + w", table, "logistic", split), "separation").split(":")[1]


@pytest.mark.parametrize("family", ["logistic", "poisson"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_category_with_no_events_is_named(table, family, split):
    table.loc[table.kind == "c", family] = 0
    assert ": C(kind)[T.c];" in finding(fit("x + C(kind)", table, family, split), "separation")


@pytest.mark.parametrize("method", ["surrogate", "waves", "mre-c"])
@pytest.mark.parametrize("workers", [1, 2, 7])
def test_too_few_signals_are_named_and_give_no_nan(method, workers):
    result = fitted(made_up_plan("linear", 5000, method=method), made_up_rows("linear", workers, 0))
    assert "too-few-signals" in kinds(result)
    assert np.isfinite([*result.estimate.values(), *(result.std_error or {}).values()]).all()


@pytest.mark.parametrize(("split", "advice"), [("site", "`workers = 4`"), (None, "give `workers`")])
def test_a_study_without_workers_that_fails_says_what_to_set(table, split, advice):
    columns = {"poisson": {"range": [0, 500]}, "x": {"range": [-6, 6]}}
    study = make_study({"formula": "poisson ~ x", "family": "poisson", "columns": columns})
    result = fedshot.fit(study, table, worker_column=split, bits=16).result
    assert not result.reliable
    assert advice in result.findings[-1].message
    assert "`centre` and `spread` for poisson, x" in result.findings[-1].message
    assert not any("e+" in finding.message for finding in result.findings)


def test_no_signals_give_no_estimate():
    result = decode_result([Wave(build_estimator(made_up_plan("linear", 5000)), Tally.empty())])
    assert (result.estimate, result.reliable, result.workers) == ({}, False, 0)


def test_an_answer_outside_the_box_is_named():
    plan = made_up_plan("logistic", 5000, method="surrogate", radius=0.2)
    assert "edge-of-box" in kinds(fitted(plan, made_up_rows("logistic", 5000, 0)))


def test_clipping_is_named():
    rows = made_up_rows("linear", 2000, 0)
    wild = rows_of(rows.x, rows.columns["response"] * np.where(np.arange(2000) % 10, 1, 100), rows.counts)
    assert "clipping" in kinds(fitted(made_up_plan("linear", 2000), wild))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("workers", "n"), [(1500, 1), (6, 200)])
def test_intervals_cover_the_truth_in_1000_studies(family, workers, n):
    plan = made_up_plan(family, workers, n=n)
    results = [fitted(plan, made_up_rows(family, workers, seed, n=n), seed) for seed in range(1000)]
    coverage = np.mean([covers(result, truth(3)) for result in results])
    print(f"{family}, {workers} workers: coverage {coverage:.3f}")
    assert 0.93 <= coverage <= 0.97
    assert np.mean([result.reliable for result in results]) >= 0.95


def test_sites_whose_outcome_is_nearly_separated_are_right_or_say_so(table):
    table["w"] = np.exp(1.5 * table.w)
    table["logistic"] = (np.random.default_rng(2).logistic(size=6000) < 8 * table.w - 4 + 3 * table.x) * 1
    for split in SPLITS[1:]:
        result = fedshot.fit("logistic ~ x + w", table, family="logistic", worker_column=split).compared
        gaps = (numbers(result.estimate) - numbers(result.pooled)) / numbers(result.pooled_std_error)
        assert np.abs(gaps).max() < 1 or not result.reliable


def counts_with_an_extreme_column(table, tail):
    """Each seed's verdict, and its distance from statsmodels' pooled fit."""
    table["w"] = np.where(np.arange(6000) % 10, 0, np.exp(tail * table.w))
    table["poisson"] = np.random.default_rng(3).poisson(np.exp(0.5 * table.x) * (1 + table.w) ** 0.7)
    pooled = smf.glm("poisson ~ x + w", table, family=GLM["poisson"]).fit(cov_type="HC0")
    results = [fit("x + w", table, "poisson", None, seed=seed) for seed in range(5)]
    gaps = np.array([(pd.Series(result.estimate) - pooled.params) / pooled.bse for result in results])
    return np.array([result.reliable for result in results]), np.sqrt((gaps**2).mean(axis=1))


def test_counts_with_a_long_tailed_column_are_right_and_reliable(table):
    reliable, distances = counts_with_an_extreme_column(table, tail=1.0)
    assert reliable.sum() >= 4
    assert distances[reliable].max() < 1.5


def test_counts_that_rest_on_a_few_extreme_rows_are_not_called_reliable(table):
    reliable, distances = counts_with_an_extreme_column(table, tail=1.6)
    assert distances.max() > 1, "the table must be hard enough to go wrong"
    assert not reliable[distances > 1].any()
