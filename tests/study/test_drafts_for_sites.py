"""A draft from one site's table is a study that the other sites can answer."""

import numpy as np
import pandas as pd
import pytest

from fedshot import draft_study, fit, load_study
from fedshot.results.summary import distance
from harness import run

FORMULAS = {"linear": "stay ~ age + smoker", "logistic": "died ~ age + smoker", "poisson": "visits ~ age"}


def hospitals(first_rows, sites=18):
    """They differ in size and in their patients' ages, and the first is the smallest."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(sites), [first_rows, *rng.integers(100, 900, sites - 1)])
    age, smoker = rng.normal(45 + 30 * site / sites, 8), rng.integers(0, 2, len(site))
    return pd.DataFrame(
        {
            "site": site,
            "age": age,
            "smoker": smoker,
            "stay": 0.1 * age + smoker + rng.exponential(3, len(site)),
            "died": (rng.logistic(size=len(site)) < 0.03 * age + 0.5 * smoker - 2.5) * 1,
            "visits": rng.poisson(np.exp(0.02 * age)),
        }
    )


def test_init_on_one_site_gives_a_study_that_all_sites_answer(tmp_path):
    table, path = hospitals(36), tmp_path / "study.toml"
    table[table.site == 0].to_csv(tmp_path / "first.csv", index=False)
    model = ["--formula", FORMULAS["logistic"], "--family", "logistic"]
    done = run("init", tmp_path / "first.csv", *model, "--set", "workers=18", "-o", path)
    study = load_study(path)
    assert (study.workers, study.mean_rows, study.max_rows) == (18, 36, None)
    assert (study.columns["died"].range, study.columns["smoker"].range) == ((0, 1), (0, 1))
    assert "1 of the 18 workers" in done.stderr
    assert distance(fit(study, table, worker_column="site").compared) < 0.5


@pytest.mark.parametrize("family", FORMULAS)
@pytest.mark.parametrize(
    ("rows", "sites", "keys"),
    [
        (18, 18, {"workers": 18}),
        (40, 18, {"workers": 18, "worker_column": "site"}),
        (40, 5, {"sites": list(range(5))}),
        (150, 120, {"workers": 120}),
    ],
)
def test_every_site_can_answer(family, rows, sites, keys):
    table = hospitals(rows, sites)
    study = draft_study(table[table.site == 0], FORMULAS[family], family=family, **keys)
    fitted = fit(study, table, worker_column="site")
    assert (study.mean_rows, study.max_rows, fitted.result.workers) == (rows, None, sites)
    assert fitted.result.estimate["age"] == pytest.approx(fitted.pooled["age"], rel=0.1)


def test_what_one_site_lacks_is_still_allowed():
    ward = pd.Categorical(["a", "b", "a"], ["a", "b", "c"])
    table = pd.DataFrame({"visits": 0, "beds": 200, "urban": 1, "ward": ward})
    columns = draft_study(table, "visits ~ beds + urban + ward", family="poisson", workers=6).columns
    ranges = [columns[name].range for name in ("visits", "beds", "urban")]
    assert ranges == [(0, 10), (-1800, 2200), (0, 1)]
    assert (columns["beds"].spread, columns["ward"].levels) == (None, ("a", "b", "c"))


@pytest.mark.parametrize("keys", [{"workers": 100_000}, {"workers": 18, "max_rows": 1}])
def test_rows_that_are_workers_stay_so(keys):
    study = draft_study(hospitals(100, 2), "stay ~ age", **keys)
    assert (study.mean_rows, study.max_rows) == (1, 1)
