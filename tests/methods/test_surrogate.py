import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedshot
from fedshot.errors import InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.methods.polynomials import Monomials
from made_up import (
    covers,
    distance,
    errors_are_as_stated,
    fitted,
    kinds,
    made_up_plan,
    made_up_rows,
    numbers,
    rows_of,
    truth,
)


@pytest.mark.parametrize(
    ("family", "workers", "n", "form", "within"),
    [
        ("linear", 3000, 1, "exact", 0.02),
        ("linear", 300, 2, "exact", 0.02),
        ("linear", 300, 40, "exact", 0.02),
        ("linear", 4, 500, "local", 1e-6),
        ("logistic", 5000, 1, "box", 0.4),
        ("logistic", 4, 500, "local", 0.05),
        ("poisson", 5000, 1, "box", 0.6),
        ("poisson", 4, 500, "local", 0.05),
        ("huber", 5000, 1, "box", 0.4),
        ("huber", 4, 500, "local", 0.2),
    ],
)
@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_each_form_matches_the_pooled_fit(family, workers, n, form, within, ridge):
    plan = made_up_plan(family, workers, n=n, method="surrogate", ridge=ridge)
    rows = made_up_rows(family, workers, seed=1, n=n)
    result = fitted(plan, rows)
    assert result.details["form"] == form
    assert result.reliable, result.findings
    assert distance(result, plan, rows) < within
    assert errors_are_as_stated(result, pooled_fit(plan, rows)[1])
    assert result.widening < (2 if form == "box" else 1.15)


def test_workers_count_by_their_rows():
    counts = np.random.default_rng(0).integers(1, 30, 400)
    rows = made_up_rows("linear", int(counts.sum()), seed=2)
    # Large workers differ, so a fit that weighed workers equally would land elsewhere.
    rows = rows_of(rows.x, rows.columns["response"] + np.repeat(counts > 15, counts), counts)
    plan = made_up_plan("linear", 400, method="surrogate", mean_rows=15, max_rows=29, ridge=0.2)
    assert distance(fitted(plan, rows), plan, rows) < 0.02


def test_a_worker_with_more_rows_than_declared_is_still_unbiased():
    plan = made_up_plan("linear", 4000, method="surrogate", mean_rows=2, max_rows=2)
    rows = made_up_rows("linear", 4000, seed=3, n=3)
    assert distance(fitted(plan, rows), plan, rows) < 2.5


def test_the_noise_of_more_rows_than_declared_shows_as_widening():
    plan, rows = (
        made_up_plan("linear", 3000, d=4, method="surrogate"),
        made_up_rows("linear", 3000, 3, d=4, n=5),
    )
    result = fitted(plan, rows)
    ratios = numbers(result.std_error) / pooled_fit(plan, rows)[1]
    assert ratios.mean() > 1.8
    assert result.widening == pytest.approx(ratios.max(), rel=0.25)


def test_sites_match_least_squares_to_six_digits_on_raw_years_and_incomes():
    rng = np.random.default_rng(4)
    table = pd.DataFrame({"site": rng.integers(0, 5, 4000), "income": rng.lognormal(10.5, 0.8, 4000)})
    table["year"] = 1985 + 3 * table.site + rng.integers(0, 6, 4000)
    table["y"] = 3 * (table.year - 1990) + 1e-3 * table.income + rng.normal(0, 1 + table.site, 4000) * 5
    formula = "y ~ year * income"
    fit, reference = fedshot.fit(formula, table, worker_column="site"), smf.ols(formula, table)
    reference = reference.fit(method="qr", cov_type="HC0")
    assert fit.params.to_dict() == pytest.approx(reference.params.to_dict(), rel=1e-7)
    assert fit.bse.to_dict() == pytest.approx(reference.bse.to_dict(), rel=1e-3)


def test_wide_sites_whose_fits_differ_have_the_pooled_errors():
    plan, rows = made_up_plan("linear", 4, d=30, n=500), made_up_rows("linear", 4, seed=5, d=30, n=500)
    apart = rows_of(rows.x, rows.columns["response"] + np.repeat([0, 2, -2, 1], 500), rows.counts)
    result = fitted(plan, apart)
    assert numbers(result.std_error) == pytest.approx(pooled_fit(plan, apart)[1], rel=0.15)


def test_a_coarse_budget_widens_a_fleets_intervals_and_says_by_how_much():
    plan = made_up_plan("linear", 400, n=50, method="surrogate", bits=24)
    results = [fitted(plan, made_up_rows("linear", 400, seed, n=50), seed) for seed in range(100)]
    assert all(result.reliable and "coarse" in kinds(result, fatal=False) for result in results)
    assert np.mean([covers(result, truth(3)) for result in results]) > 0.92
    ratios = numbers(results[0].std_error) / pooled_fit(plan, made_up_rows("linear", 400, 0, n=50))[1]
    assert results[0].widening == pytest.approx(ratios.max(), rel=0.15)
    assert results[0].widening > 2


def test_a_coarse_budget_is_fatal_for_sites_whose_scores_are_rounded_too():
    plan = made_up_plan("linear", 5, n=5000, method="surrogate", bits=240)
    assert "coarse" in kinds(fitted(plan, made_up_rows("linear", 5, seed=6, n=5000)))


def test_a_polynomial_too_low_for_the_loss_is_named():
    plan = made_up_plan("logistic", 100_000, method="surrogate", bits=30)
    rows = made_up_rows("logistic", 100_000, seed=7)
    result = fitted(plan, rows)
    assert distance(result, plan, rows) > 1.5
    assert not result.reliable


@pytest.mark.parametrize(
    ("family", "workers", "n"), [("linear", 500, 1), ("logistic", 500, 1), ("poisson", 5, 90)]
)
def test_the_smallest_budget_that_is_named_works(family, workers, n):
    with pytest.raises(InputError, match="the smallest that works is") as refusal:
        made_up_plan(family, workers, n=n, method="surrogate", bits=2)
    smallest = int(str(refusal.value).split()[-1])
    plan = made_up_plan(family, workers, n=n, method="surrogate", bits=smallest)
    assert fitted(plan, made_up_rows(family, workers, seed=8, n=n)).max_payload_bits == smallest
    with pytest.raises(InputError):
        made_up_plan(family, workers, n=n, method="surrogate", bits=smallest - 1)


def test_a_site_cannot_claim_far_more_rows_than_the_study_declares():
    plan = made_up_plan("linear", 3, n=10)
    with pytest.raises(InputError, match="41 rows"):
        fitted(plan, made_up_rows("linear", 3, seed=9, n=41))


def test_moments_give_the_polynomial_and_its_derivatives():
    rng = np.random.default_rng(10)
    u, weights, point = rng.normal(size=(7, 3)), rng.normal(size=(5, 7)), rng.normal(size=3)
    monomials = Monomials(3, 4)
    polynomial = monomials.moments(u, weights[None])[0] * monomials.multiplicities

    def by_row(order):
        return np.polynomial.polynomial.polyval(
            u @ point, np.polynomial.polynomial.polyder(weights, order), False
        )

    at_point = monomials.derivatives(polynomial[None], point)
    assert at_point.value[0] == pytest.approx(by_row(0).sum())
    assert at_point.gradient[0] == pytest.approx(by_row(1) @ u)
    assert at_point.curvature[0] == pytest.approx((u.T * by_row(2)) @ u)
    assert monomials.gradients(point[None])[0] @ polynomial == pytest.approx(at_point.gradient[0])
