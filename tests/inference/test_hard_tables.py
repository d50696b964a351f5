"""Tables that are easy to fit wrongly, or to flag with advice that does not help."""

import numpy as np
import pandas as pd
import pytest

import fedshot
from calls import FIXTURES
from fedshot import InputError
from harness import FLIGHTS, shared
from made_up import kinds, numbers
from verdict import by_hand

FAULTS = FIXTURES / "faults"


def largest_gap(result):
    """In the pooled fit's standard errors."""
    return abs((numbers(result.estimate) - numbers(result.pooled)) / numbers(result.pooled_std_error)).max()


def by_site(table, formula, family, hand):
    study = fedshot.draft_study(table, formula, family=family, worker_column="site", downlink=False)
    return fedshot.fit(by_hand(study) if hand else study, table).compared


@pytest.mark.parametrize("hand", [False, True])
@pytest.mark.parametrize(
    ("file", "formula", "family", "term", "value", "error"),
    [
        ("site_without_events.csv.gz", "died ~ age", "logistic", "age", 0.056074, 0.003188),
        ("large_counts.csv", "trade ~ x", "poisson", "x", -0.669845, 0.05832),
        ("unlike_rates.csv", "visits ~ x", "poisson", "x", 0.605015, 0.02232),
        ("cubic_in_year.csv", "y ~ year + I(year**2) + I(year**3)", "linear", -1, 0.006071, 0.009527),
    ],
)
def test_unlike_sites_reach_the_pooled_fit_in_one_round(file, formula, family, term, value, error, hand):
    result = by_site(FAULTS / file, formula, family, hand)
    name = term if isinstance(term, str) else list(result.estimate)[term]
    assert (result.reliable, result.findings) == (True, [])
    assert result.estimate[name] == pytest.approx(value, abs=0.02 * error)
    assert result.std_error[name] == pytest.approx(error, rel=0.11)
    assert result.pooled[name] == pytest.approx(value, abs=0.001 * error)


@pytest.mark.parametrize("scale", [1e-4, 1e6, 1e15])
def test_counts_are_fitted_at_any_scale(scale):
    table = pd.read_csv(FAULTS / "large_counts.csv")
    result = by_site(table.assign(trade=table.trade * scale), "trade ~ x", "poisson", hand=True)
    assert result.reliable
    assert result.estimate["x"] == pytest.approx(-0.669845, abs=0.002)
    assert result.std_error["x"] == pytest.approx(0.05832, rel=0.12)


@pytest.mark.parametrize("rows", [3000, 100_000])
def test_a_site_that_counted_nothing_does_no_harm_however_many_rows_it_has(rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.arange(3 * rows) % 3, "x": rng.normal(size=3 * rows)})
    table["y"] = rng.poisson(np.exp(0.5 * table.x)) * (table.site > 0)
    result = by_site(table, "y ~ x", "poisson", hand=True)
    assert result.reliable
    assert largest_gap(result) < 0.3


def test_a_pooled_fit_that_does_not_converge_is_not_shown():
    x = np.linspace(-1, 1, 200)
    table = {"x": x, "y": 1 * (x > 0), "site": np.arange(200) % 4}
    result = fedshot.fit("y ~ x", table, family="logistic", worker_column="site").compared
    assert result.pooled is None
    assert "no-pooled-fit" in kinds(result, fatal=False)


def test_the_advice_to_run_another_round_works_until_the_result_is_reliable():
    table, formula = FAULTS / "devices.csv.gz", "failed ~ temp + tx + tz + model"
    study = by_hand(
        fedshot.draft_study(table, formula, family="logistic", worker_column="id", downlink=False)
    )
    results = [fedshot.fit(study, table, bits=408, rounds=rounds).compared for rounds in (2, 5)]
    assert f"--rounds {results[0].round + 1}" in results[0].findings[0].message
    assert [result.reliable for result in results] == [False, True]
    assert largest_gap(results[1]) < 0.2


def test_a_method_with_its_own_noise_says_how_much_wider_its_intervals_are():
    result = fedshot.fit("arr_delay ~ dep_delay", FLIGHTS, method="mre-c", bits=32, seed=5).compared
    ratios = numbers(result.std_error) / numbers(result.pooled_std_error)
    assert result.widening == pytest.approx(ratios.max(), rel=0.5)
    assert "coarse" in kinds(result, fatal=False)
    low, high = numbers(result.interval).T
    assert ((low < numbers(result.pooled)) & (numbers(result.pooled) < high)).all()


@pytest.mark.parametrize("seed", range(3))
def test_hubers_loss_reaches_the_pooled_fit_of_diamond_prices(seed):
    table = shared("data") / "diamonds_price" / "data.csv.gz"
    result = fedshot.fit("price ~ carat + cut + color + clarity", table, family="huber", seed=seed).compared
    assert result.reliable
    assert largest_gap(result) < 0.5


@pytest.mark.parametrize(("d", "family"), [(40, "linear"), (128, "linear"), (40, "logistic")])
@pytest.mark.parametrize("workers", [99, 100])
def test_a_hundredth_worker_changes_nothing_that_matters(d, family, workers):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(20_000, d - 1))).add_prefix("x")
    formula, eta = "y ~ " + " + ".join(table.columns), table.sum(axis=1) / d**0.5
    table["y"] = (
        eta + rng.normal(size=20_000) if family == "linear" else 1 * (rng.logistic(size=20_000) < eta)
    )
    table["worker"] = np.arange(20_000) % workers
    result = fedshot.fit(formula, table, family=family, worker_column="worker").compared
    assert result.reliable
    assert largest_gap(result) < 0.1


def test_a_budget_that_would_hide_the_curvature_is_refused_with_one_that_works():
    table = pd.read_csv(FAULTS / "devices.csv.gz").assign(id=lambda table: table.index // 24)
    keys = {
        "formula": "drain ~ temp + tx + tz + model",
        "data": table,
        "worker_column": "id",
        "downlink": False,
    }
    with pytest.raises(InputError, match="too few bits") as refusal:
        fedshot.fit(**keys, bits=96)
    assert fedshot.fit(**keys, bits=int(str(refusal.value).split()[-1])).reliable


@pytest.mark.parametrize(("workers", "rows"), [(99, 50), (3000, 40)])
def test_a_worker_that_counted_nothing_is_not_lost_among_those_that_share_its_group(workers, rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"worker": np.arange(workers * rows) // rows, "x": rng.normal(size=workers * rows)})
    table["y"] = rng.poisson(1e5 * np.exp(0.1 * table.x)) * (table.worker % 5 > 0)
    for seed in range(3):
        result = fedshot.fit(
            "y ~ x", table, family="poisson", worker_column="worker", downlink=False, seed=seed
        ).compared
        assert largest_gap(result) < min(result.widening, 3) or not result.reliable
        assert result.reliable or workers > 100


def test_a_robust_fit_over_sites_follows_a_long_tail():
    keys = {"family": "huber", "threshold": 20, "worker_column": "origin"}
    result = fedshot.fit("arr_delay ~ dep_delay", FLIGHTS, **keys).compared
    assert result.reliable
    assert largest_gap(result) < 1
    assert fedshot.fit("arr_delay ~ dep_delay", FLIGHTS, rounds=2, **keys).result.widening < 1.1
