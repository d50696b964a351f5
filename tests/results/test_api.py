import csv
import json
import subprocess
import sys
from html.parser import HTMLParser

import msgspec
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedshot
from fedshot.models import FAMILIES
from fedshot.results.result import Result
from harness import FLIGHTS, shared

rng = np.random.default_rng(1)
TABLE = pd.DataFrame(
    {"x": rng.normal(size=4000), "g": rng.choice(list("abc"), 4000), "t": rng.uniform(1, 3, 4000)}
)
ETA = 0.5 * TABLE.x - 0.4 * (TABLE.g == "b")
TABLE["linear"] = ETA + rng.normal(size=4000)
TABLE["logistic"] = (rng.logistic(size=4000) < ETA) * 1
TABLE["poisson"] = rng.poisson(TABLE.t * np.exp(ETA))


@pytest.mark.parametrize(
    ("family", "peer"),
    [("linear", sm.families.Gaussian), ("logistic", sm.families.Binomial), ("poisson", sm.families.Poisson)],
)
def test_a_fit_reads_like_statsmodels(family, peer):
    formula, exposed = f"{family} ~ x + g", family == "poisson"
    offset = np.log(TABLE.t) if exposed else None
    expected = smf.glm(formula, TABLE, family=peer(), offset=offset).fit(cov_type="HC0")
    fit = fedshot.fit(formula, TABLE, family=family, offset="log(t)" if exposed else None)

    assert fit.reliable
    pd.testing.assert_series_equal(fit.pooled, expected.params, atol=1e-6)
    assert ((fit.params - expected.params).abs() < expected.bse).all()
    pd.testing.assert_series_equal(fit.bse, expected.bse, rtol=0.15)
    pd.testing.assert_frame_equal(fit.conf_int(0.2), expected.conf_int(0.2), atol=0.03)
    np.testing.assert_allclose(fit.conf_int(), list(fit.result.interval.values()))
    np.testing.assert_allclose(
        fit.predict(TABLE[["x", "g", "t"]]), expected.fittedvalues, rtol=0.05, atol=0.01
    )


def test_predictions_go_beyond_the_range_and_keep_missing_rows():
    fit = fedshot.fit("linear ~ x", TABLE)
    intercept, slope = fit.params
    np.testing.assert_allclose(fit.predict({"x": [None, 100.0]}), [np.nan, intercept + 100 * slope])


class Gamma(fedshot.Loss):
    """As a user writes it: with no `mean` of its own."""

    def value(self, eta, y):
        return y * np.exp(-eta) + eta

    def slope(self, eta, y):
        return 1 - y * np.exp(-eta)

    def curvature(self, eta, y):
        return y * np.exp(-eta)

    def bad_labels(self, y):
        return None if (y > 0).all() else "above zero"

    def link(self, mean):
        return float(np.log(mean))


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e9])
def test_a_custom_loss_predicts_its_mean(monkeypatch, scale):
    monkeypatch.setitem(FAMILIES, "gamma", Gamma)
    table = TABLE.assign(cost=np.random.default_rng(2).gamma(3, scale * np.exp(ETA) / 3))
    expected = smf.glm("cost ~ x + g", table, family=sm.families.Gamma(sm.families.links.Log())).fit()
    fit = fedshot.fit("cost ~ x + g", table, family="gamma")
    np.testing.assert_allclose(fit.predict(table), expected.fittedvalues, rtol=0.03)
    np.testing.assert_allclose(fit.predict(table), np.exp(fit.predict(table, linear=True)), rtol=1e-9)
    assert np.isnan(fit.predict({"x": [None, 1.0], "g": ["a", "a"]})).tolist() == [True, False]


def test_a_study_may_take_the_place_of_the_formula():
    study = fedshot.draft_study(TABLE, "linear ~ x", method="mre-c", bits=64)
    expected = fedshot.fit("linear ~ x", TABLE, method="mre-c", bits=96, seed=3).result
    assert fedshot.fit(study, TABLE, bits=96, seed=3).result == expected


def test_a_served_result_has_the_same_wrapper():
    rehearsed = fedshot.fit("linear ~ x", TABLE)
    served = fedshot.Fit(msgspec.json.decode(msgspec.json.encode(rehearsed.result), type=Result))
    pd.testing.assert_frame_equal(served.conf_int(), rehearsed.conf_int())
    assert "pooled" in rehearsed.summary()
    assert "pooled fit" not in served.summary()


def test_an_unreliable_result_is_hard_to_miss():
    fit = fedshot.fit("linear ~ x + twice", TABLE.assign(twice=2 * TABLE.x))
    with pytest.warns(fedshot.UnreliableWarning, match="twice"):
        assert np.isfinite(fit.params).all()
    assert all("UNRELIABLE" in view for view in (fit.summary(), repr(fit), fit._repr_html_()))


def test_a_sweep_shows_what_bits_and_workers_buy():
    trials = fedshot.sweep(
        "linear ~ x", TABLE, budgets=[1, 8, 64], fleet_sizes=[250, 4000], method="surrogate"
    )
    by_size = {(trial.workers, trial.bits): trial for trial in trials}
    assert "smallest that works" in by_size[4000, 1].refused
    assert by_size[4000, 64].median_z < 0.1 < by_size[4000, 8].median_z
    assert by_size[250, 64].error_ratio == pytest.approx(4, rel=0.2)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(
    ("method", "formula", "heading"),
    [
        ("mre-c", "air_time ~ distance", "The gradient field"),
        ("mre-c", "air_time ~ 0 + distance", "The gradient field"),
        ("mre-c", "air_time ~ distance + hour", "The vote"),
        ("waves", "air_time ~ distance + origin", "The waves"),
    ],
)
def test_a_report_is_self_contained_and_draws_the_method(tmp_path, method, formula, heading):
    fit = fedshot.fit(formula, FLIGHTS, method=method)
    fit.report(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    for part in (heading, "Verdict", f"{fit.result.max_payload_bits} bits", "On the wire", "dropped 75"):
        assert part in page.text
    assert page.tags.count("svg") > len(fit.result.estimate)
    assert not {"src", "href"} & page.attributes


def test_names_stay_text(tmp_path):
    markup, formula = "<script>alert(1)</script>\x1b[31m", "=1+1"
    table = TABLE.rename(columns={"x": formula}).replace({"g": {"b": markup}})
    fit = fedshot.fit(f"linear ~ `{formula}` + C(g, Treatment('a'))", table, method="waves")
    fit.report(tmp_path / "report.html")
    fit.to_csv(tmp_path / "terms.csv")

    page = Page(tmp_path / "report.html")
    assert markup in page.text
    assert "script" not in page.tags
    assert "\x1b" not in fit.summary()
    last = list(csv.reader((tmp_path / "terms.csv").read_text().splitlines()))[-1]
    assert (last[0], float(last[1])) == ("'=1+1", fit.params[formula])


def test_importing_the_package_is_free_and_every_export_exists():
    script = "import sys, fedshot, fedshot_cli.main; print({'numpy', 'grpc', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    assert all(getattr(fedshot, name) for name in fedshot.__all__)


def test_reference_tables_give_the_pooled_fit_of_statsmodels():
    tables = sorted(shared("data").glob("*/data.csv.gz"))
    assert tables
    for data in tables:
        case = json.loads(data.with_name("case.json").read_text())
        fit = fedshot.fit(case["formula"], data, family=case["family"], worker_column=case["worker_column"])
        assert (fit.result.workers, fit.dropped) == (
            case["n_workers"],
            case["rows_in_file"] - case["rows_used"],
        )
        assert list(fit.pooled.index) == case["fit"]["names"]
        np.testing.assert_allclose(fit.pooled, case["fit"]["estimates"], rtol=1e-6)


def test_changing_the_table_afterwards_does_not_change_the_comparison():
    rng = np.random.default_rng(0)
    table = {"x": rng.normal(size=500), "y": rng.normal(size=500)}
    slope = np.polyfit(table["x"], table["y"], 1)[0]
    fitted = fedshot.fit("y ~ x", table)
    table["x"][:], table["y"][:] = 0, 0
    assert fitted.compared.pooled["x"] == pytest.approx(slope)
