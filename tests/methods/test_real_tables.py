"""Default studies on real tables, against statsmodels' pooled fits."""

import json

import numpy as np
import pytest

from fedshot.methods.planning import first_plan
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.reading import read_rows
from fedshot.results.decoding import decode_result
from fedshot.study.draft import draft_study
from fedshot.study.formula import expand_formula
from harness import shared
from made_up import numbers, replaced, waves_of

FLEETS = ["aircraft_delay", "cps_wage", "german_doctor_visits", "flights_cancelled", "diamonds_price"]
SITES = [("county_murders", "statefips"), ("flights_cancelled", "origin")]
QUICKSTART = ["simple", "simple_by_aircraft", "rich", "rich_by_airline"]


def rehearsals(name, seeds, worker_column=None, bits_each=None):
    """Each seed's result, its distance from the pooled fit, and the pooled standard errors."""
    if name in QUICKSTART:
        path = shared("data") / "quickstart" / "flights.csv"
        case = json.loads((path.parent / "case.json").read_text())["models"][name]
    else:
        path = shared("data") / name / "data.csv.gz"
        case = json.loads((path.parent / "case.json").read_text())
    worker_column, pooled = worker_column or case["worker_column"], case["fit"]
    bits = bits_each and bits_each * case["n_coefficients"]
    study = draft_study(path, case["formula"], family=case["family"], worker_column=worker_column, bits=bits)
    formula = expand_formula(study)
    table = read_rows(path, first_plan(study, formula), worker_column)
    keys = worker_keys(table.ids)
    plans = (first_plan(replaced(study, seed=seed), formula) for seed in range(seeds))
    results = [decode_result(waves_of(plan, table.rows, keys)) for plan in plans]
    assert list(results[0].estimate) == pooled["names"]
    errors = np.array(pooled["se_hc0" if study.has_sites else "se_robust"])
    gaps = np.array([numbers(result.estimate) - pooled["estimates"] for result in results])
    distances = np.sqrt(((gaps / errors) ** 2).mean(axis=1))
    ratios = np.array([numbers(result.std_error) / errors for result in results])
    print(
        f"{name} by {worker_column}: {results[0].method}, {results[0].max_payload_bits} bits, median z "
        f"{np.median(distances):.2f}, worst {distances.max():.2f}, {sum(r.reliable for r in results)} of "
        f"{seeds} reliable, standard errors {ratios.min():.2f} to {ratios.max():.2f} of statsmodels', "
        f"median widening {np.median([result.widening for result in results]):.2f}"
    )
    return results, distances, ratios


@pytest.mark.parametrize(("name", "worker_column"), [(name, None) for name in FLEETS + QUICKSTART] + SITES)
@pytest.mark.parametrize("seeds", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_defaults_reach_the_pooled_fit(name, worker_column, seeds):
    results, distances, ratios = rehearsals(name, seeds, worker_column)
    assert np.median(distances) <= 0.5
    assert distances.max() <= 1.5
    for result, ratio in zip(results, ratios, strict=True):
        assert result.reliable, result.findings
        assert result.workers < 100 or result.bits <= 64 * len(ratio)
        assert ratio.min() >= 0.85
        assert result.widening < 1.4
        assert ratio.max() <= 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", FLEETS)
def test_fleets_reach_it_with_16_bits_a_coefficient(name):
    results, distances, _ = rehearsals(name, 10, bits_each=16)
    assert distances.max() <= 1
    assert all(result.reliable for result in results)
