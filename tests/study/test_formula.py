import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from fedshot import InputError, draft_study, plan_study
from fedshot.protocol.reading import read_rows

rng = np.random.default_rng(0)
ROWS = 300
TABLE = pd.DataFrame(
    {
        "y": rng.uniform(1, 9, ROWS),
        "x": rng.uniform(1, 5, ROWS),
        "w": rng.normal(size=ROWS),
        "a": rng.choice(["b", "Z", "a c"], ROWS),
        "b": rng.choice(["u", "v"], ROWS),
        "month": rng.choice([1, 2, 10], ROWS),
        "dose": rng.choice([0.5, 2.0, 10.0], ROWS),
        "flag": rng.random(ROWS) < 0.4,
        "grade": pd.Categorical(rng.choice(["low", "mid", "high"], ROWS), ["low", "mid", "high"]),
        "band": pd.cut(rng.uniform(0, 30, ROWS), [0, 5, 10, 30]),
        "same": "k",
        "Intercept": 1,
        "my col": rng.normal(size=ROWS),
    }
)


def design(formula, table=TABLE, **keys):
    plan = plan_study(draft_study(table, formula, method="average", **keys))
    return plan.names, read_rows(table, plan).rows


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y ~ x + a + w + C(month)",
        "y ~ 0 + x + a + b",
        "y ~ x - 1",
        "y ~ a * b",
        "y ~ a:b",
        "y ~ 0 + a:b",
        "y ~ a / b",
        "y ~ x:a",
        "y ~ w:x + x * a + w",
        "y ~ a * x * b",
        "y ~ a:b:flag + b",
        "y ~ (x + w + a) ** 2",
        "y ~ (x + w + a + b + flag + month) ** 6",
        "y ~ (x + w + a + b) ** 50",
        "y ~ (x + w) * (x + a)",
        "y ~ x ** 1",
        "y ~ flag + grade + C(dose)",
        "y ~ month + C(month):x",
        "y ~ C(a, Treatment('b')) + C(month, Treatment(reference=10))",
        'y ~ C(a, Treatment(reference="b")) * x',
        "y ~ C(b, levels=['v', 'u'])",
        "np.log(y) ~ np.sqrt(x) + I(x**2) + I(w ** 3) + np.exp(w) + np.log1p(x) + np.abs(w)",
        "np.sqrt(y) ~ np.log(x + 1) + np.log10(x) + np.power(w, 4) + np.square(w)",
        "y ~ Q('my col') * b",
    ],
)
def test_names_and_columns_are_those_of_statsmodels(formula):
    expected = smf.ols(formula, TABLE)
    names, rows = design(formula)
    assert names == expected.exog_names
    np.testing.assert_allclose(rows.x, expected.exog, rtol=1e-14)
    np.testing.assert_allclose(rows.columns["response"], expected.endog, rtol=1e-14)


def test_backticks_dotted_names_and_an_offset():
    table = TABLE.rename(columns={"x": "Sepal.Length"})
    names, rows = design("y ~ `my col` + log(Sepal.Length)", table, offset="log(dose)")
    assert names == ["Intercept", "my col", "log(Sepal.Length)"]
    np.testing.assert_allclose(rows.x[:, 2], np.log(TABLE.x))
    np.testing.assert_allclose(rows.columns["offset"], np.log(TABLE.dose))


def test_intervals_from_pandas_keep_their_order():
    assert design("y ~ band")[0] == ["Intercept", "band[T.(5, 10]]", "band[T.(10, 30]]"]


def test_the_response_may_be_one_level_of_a_category():
    _, rows = design("I(a == 'Z') ~ x", family="logistic")
    np.testing.assert_array_equal(rows.columns["response"], TABLE.a == "Z")


def test_a_formula_is_never_evaluated(tmp_path):
    trace = tmp_path / "trace"
    with pytest.raises(InputError, match="cannot use"):
        design(f"y ~ I(open({str(trace)!r}, 'w'))")
    assert not trace.exists()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("x + w", "has no response"),
        ("y ~ 0", "no terms"),
        ("y ~ x +* w", "cannot read the formula"),
        ("y ~ x | a", "cannot read the formula"),
        ("y + x ~ w", "one numeric column"),
        ("y ~ y + x", "both sides"),
        ("y ~ .", "name its columns"),
        ("y ~ x + x**2", r"write a power of a column as I\(x\*\*2\)"),
        ("a ~ x", r"for a yes/no outcome, write I\(a == "),
        ("y ~ Intercept", "2 coefficients would be called 'Intercept'"),
        ("y ~ same", "only the level 'k'"),
        ("y ~ scale(x)", r"cannot use scale\(x\)"),
        ("y ~ log(sqrt(x))", "cannot use"),
        ("y ~ I(x**9)", "cannot use"),
        ("y ~ C(a, Sum)", "cannot use"),
        ("y ~ x + offset(w)", "`offset` key"),
        ("y ~ C(b, Treatment('uu'))", "did you mean 'u'"),
        ("y ~ mnth", "did you mean 'month'"),
        ("y ~ log(w)", r"column 'w', data row \d+: log\(-.*\) is not finite"),
        ("y ~ log(a)", "is not a number"),
        ("y ~ C(x)", "limit of 128 coefficients"),
        ("y ~ " + "*".join(f"x{i}" for i in range(40)), "too many terms"),
        ("y ~ (" + "+".join(f"x{i}" for i in range(40)) + ") ** 5", "too many terms"),
        ("y ~ (x + w) ** 1.5", "whole number"),
    ],
)
def test_a_bad_formula_is_explained(formula, message):
    with pytest.raises(InputError, match=message):
        design(formula)


@pytest.mark.parametrize(
    ("term", "meant"),
    [
        ("x*x", TABLE.x**2),
        ("x:x", TABLE.x**2),
        ("x*x*x", TABLE.x**3),
        ("x:w:x", TABLE.x**2),
        ("x*(w + x)", TABLE.x**2),
        ("x:Q('x')", TABLE.x**2),
        ("x^4", TABLE.x**4),
        ("(x + 1)**2", TABLE.x**2),
        ("x**0.5", TABLE.x**0.5),
        ("`my col`**2", TABLE["my col"] ** 2),
        ("Q('my col')*Q('my col')", TABLE["my col"] ** 2),
    ],
)
def test_a_power_that_a_formula_would_lose_is_refused_with_a_hint_that_works(term, meant):
    with pytest.raises(InputError) as caught:
        design(f"y ~ {term}")
    [hint] = re.findall("power of a column as (.*)", str(caught.value))
    np.testing.assert_allclose(design(f"y ~ {hint}")[1].x[:, 1], meant)


@pytest.mark.parametrize(
    "term", ["log(x)**2", "log(x):np.log(x)", "sqrt(x)*sqrt(x)", "x**5", "x**1.5", "(x:w)**2", "I(x**2)**2"]
)
def test_a_power_that_no_formula_has_is_left_to_a_new_column(term):
    with pytest.raises(InputError, match=r"compute the power as a new column of the table$"):
        design(f"y ~ {term}")
