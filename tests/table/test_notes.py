"""What a table most likely does not mean is named to those who draft from it and those who fit it."""

import numpy as np
import pandas as pd
import pytest

from calls import FIXTURES
from fedshot import InputError, fit
from harness import run

FAULTS = FIXTURES / "faults"
DAYS = pd.date_range("2024-01-11", periods=4).repeat(10)
Y = np.random.default_rng(0).normal(size=40)


@pytest.mark.parametrize("command", ["init", "fit"])
def test_the_commands_name_a_sentinel_ids_alike_and_dates(tmp_path, command):
    table = pd.read_csv(FAULTS / "sentinel.csv").assign(
        site=pd.read_csv(FAULTS / "id_case.csv").site, day=np.tile(["2024-03-01", "2024-03-02"], 15)
    )
    table.to_csv(tmp_path / "table.csv", index=False)
    options = ["--formula", "y ~ x + day", "--worker-column", "site"]
    output = ["-o", tmp_path / "study.toml"] if command == "init" else []
    done = run(command, tmp_path / "table.csv", *options, *output)
    for part in ("x is -999 in 2 rows", "'A' and 'a' in site differ only in letter case", "day holds dates"):
        assert part in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("others", "codes"),
    [
        (np.arange(18, 90, 2), [999]),
        (np.arange(18, 90, 2), [-999, -998]),
        (np.arange(36) * 5000, [-99]),
        (np.arange(36) % 2, [9]),
        (np.linspace(-20, 30, 36), [9999.9, -9999]),
    ],
)
def test_a_code_for_missing_is_named(others, codes):
    x = np.append(others, codes)
    for formula in ("y ~ x", "x ~ y"):
        note = fit(formula, {"y": Y[: len(x)], "x": x}).note
        assert [f"x is {code} in 1 row" in note for code in codes] == [True] * len(codes)


@pytest.mark.parametrize(
    "x", [np.arange(60, 100), np.arange(40) % 10, np.arange(40) % 3 - 1, np.arange(40) % 2 * 2 - 1]
)
def test_a_nine_or_minus_one_among_its_neighbours_is_a_number(x):
    assert fit("y ~ x", {"y": Y, "x": x}).note == ""


@pytest.mark.parametrize(
    "days",
    [DAYS, DAYS.date, *(DAYS.strftime(form) for form in ("%Y-%m-%d", "%m/%d/%y", "%d-%b-%Y", "%b %d, %Y"))],
)
def test_dates_as_levels_are_named(save, days):
    table = pd.DataFrame({"y": Y, "day": days})
    for source in (table, save(table.to_csv(index=False))):
        assert "day holds dates" in fit("y ~ day", source).note


@pytest.mark.parametrize("rows", [200, 2000])
def test_too_many_levels_are_traced_to_dates_or_to_numbers_as_text(rows):
    table = {
        "y": np.arange(rows),
        "day": pd.date_range("2020", periods=rows),
        "x": np.arange(rows).astype(str),
    }
    with pytest.raises(InputError, match="day holds dates"):
        fit("y ~ day", table)
    with pytest.raises(InputError, match="x holds numbers as text"):
        fit("y ~ x", table)


def test_numbers_as_text_are_named():
    assert "x holds numbers as text" in fit("y ~ x", {"y": Y, "x": ["1.5", "2.5"] * 20}).note
