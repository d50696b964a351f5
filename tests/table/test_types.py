"""A table with types is read by them, and a word such as NA is a value wherever something says so."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import statsmodels.formula.api as smf

from calls import FIXTURES
from fedshot import InputError, draft_study, fit, load_study, plan_study, write_study
from fedshot.protocol.reading import read_rows
from fedshot.study.file import make_study
from fedshot.table import read_table

FAULTS = FIXTURES / "faults"
REGIONS = pd.read_parquet(FAULTS / "region_na.parquet")


@pytest.fixture(params=["pandas", "parquet", "arrow", "polars", "dict"])
def typed(request, tmp_path):
    """A pandas table, as each kind of source."""

    def convert(frame):
        frame.to_parquet(tmp_path / "table.parquet", row_group_size=7)
        return {
            "pandas": frame,
            "parquet": tmp_path / "table.parquet",
            "arrow": pa.Table.from_pandas(frame),
            "polars": pl.from_pandas(frame),
            "dict": {name: frame[name].array for name in frame},
        }[request.param]

    return convert


def assert_north_america(fitted):
    assert fitted.dropped == 0
    assert fitted.params["region[T.NA]"] == pytest.approx(4.2, abs=0.005)


def test_na_is_a_level_of_a_typed_table(typed):
    fitted = fit("y ~ region", typed(REGIONS), worker_column="site")
    assert_north_america(fitted)
    predicted = fitted.predict(typed(pd.DataFrame({"region": ["NA", None, "AS"]})))
    assert predicted[0] - predicted[2] == pytest.approx(4.2, abs=0.005)
    assert np.isnan(predicted[1])


@pytest.mark.parametrize(
    ("formula", "keys"),
    [
        ("y ~ C(region, levels=['AS', 'Europe', 'null'])", {}),
        ("y ~ C(region, Treatment('null'))", {}),
        ("y ~ region", {"columns.region.levels": ["AS", "Europe", "null"]}),
        ("I(region == 'null') ~ y", {}),
    ],
)
def test_a_declared_level_wins_over_a_word_for_missing(save, tmp_path, formula, keys):
    text = (FAULTS / "region_na.csv").read_text().replace("NA", "null").replace("EU", "Europe")
    path = save(text + "c,N/A,1\nc,,1\n")
    write_study(draft_study(path, formula, **keys), tmp_path / "study.toml")
    fitted = fit(load_study(tmp_path / "study.toml"), path)
    assert (fitted.result.workers, fitted.dropped) == (18, 2)


@pytest.mark.parametrize("keys", [{}, {"columns.region.levels": ["AS", "EU", "NA"]}])
def test_na_among_two_letter_codes_is_a_level(save, keys):
    fitted = fit("y ~ region", save((FAULTS / "region_na.csv").read_text()), worker_column="site", **keys)
    assert_north_america(fitted)
    assert "'NA' in region (6 rows) is read as a name" in fitted.note


def test_na_among_words_is_missing_and_the_note_says_how_to_keep_it(save):
    text = (FAULTS / "region_na.csv").read_text().replace("AS", "Asia").replace("EU", "Europe")
    fitted = fit("y ~ region", save(text), worker_column="site")
    assert fitted.dropped == 6
    assert "'NA' in region is read as missing: if it is a level, list it" in fitted.note


def test_a_typed_na_that_the_study_does_not_list_is_not_dropped(typed):
    study = draft_study(REGIONS[REGIONS.region != "NA"], "y ~ region")
    with pytest.raises(InputError, match=r"data row 3: unknown level 'NA'.*make it a null"):
        fit(study, typed(REGIONS))


def test_na_is_an_id(save, typed):
    frame = REGIONS.assign(site=REGIONS.site.replace({"a": "NA", "b": "null"}))
    plan = plan_study(draft_study(frame, "y ~ 1", worker_column="site"))
    for source in (save(frame.to_csv(index=False)), typed(frame)):
        assert read_rows(source, plan, "site").ids.tolist() == [b"NA", b"null", b"c"]


def test_nan_is_missing_among_floats_and_in_a_mixed_column():
    plan = plan_study(draft_study({"y": [1, 2, 3]}, "y ~ 1"))
    floats = pl.DataFrame({"y": [1, 2, 3], "id": [7.0, np.nan, 8.0]})
    assert read_rows(floats, plan, "id").ids.tolist() == [b"7", b"8"]
    mixed = {"y": [1, "NA", 3, 2], "id": [7, "b", np.nan, "c"]}
    assert read_rows(mixed, plan, "id").ids.tolist() == [b"7", b"c"]


def test_a_categorical_of_integers_in_parquet_is_a_category():
    fitted = fit("y ~ race", FAULTS / "integer_category.parquet", worker_column="site")
    assert fitted.params[["race[T.2]", "race[T.3]"]].tolist() == pytest.approx([3.55, 0.95], abs=0.005)


@pytest.mark.parametrize(
    "values",
    [
        ["10", "01", "02"],
        ["2", "10", "3"],
        pd.Categorical([10, 1, 2]),
        pd.Categorical([0.5, 10, 2]),
        pd.Categorical(["mid", "low", "high"], ["low", "mid", "high"]),
        pd.Categorical(["mid", "low", "high"], ["low", "mid", "high"], ordered=True),
    ],
    ids=["padded digits", "digits", "integers", "floats", "listed", "ordered"],
)
def test_categories_are_those_of_statsmodels(typed, values):
    frame = REGIONS.assign(code=pd.Series(values).iloc[np.arange(18) % 3].array)
    source = typed(frame)
    if isinstance(source, pl.DataFrame) and frame.code.dtype == "category":
        names = frame.code.cat.rename_categories(str)
        source = source.with_columns(code=pl.Series(list(names), dtype=pl.Enum(list(names.cat.categories))))
    expected, fitted = smf.ols("y ~ code", frame).fit().params, fit("y ~ code", source, worker_column="site")
    assert list(fitted.params.index) == list(expected.index)
    np.testing.assert_allclose(fitted.params, expected, atol=0.005)


@pytest.mark.parametrize("formula", ["y ~ dose", "y ~ C(dose)"])
def test_single_precision_answers_a_study_from_csv(formula):
    plan = plan_study(draft_study(FAULTS / "doses.csv", formula, worker_column="site"))
    site, whole = read_rows(FAULTS / "doses_site_c.parquet", plan), read_rows(FAULTS / "doses.csv", plan)
    assert site.rows.x.tolist() == whole.rows.x[-6:].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_narrow_floats_are_the_decimals_that_they_print_as(typed, dtype):
    rng = np.random.default_rng(0)
    widest = 9 if dtype is np.float32 else 3
    values = rng.normal(size=500) * 10.0 ** rng.integers(-widest, widest + 1, 500)
    values = values[np.abs(values) > np.finfo(dtype).smallest_normal]
    values = np.array([*values, *values.round(2), 0, 0.1, 1000, np.nan, np.inf], dtype)
    read = read_table(typed(pd.DataFrame({"x": values})), ["x"]).numbers("x")
    np.testing.assert_array_equal(read, [float(str(value)) for value in values])


@pytest.mark.parametrize("formula", ["y ~ dose", "y ~ C(dose)"])
@pytest.mark.parametrize(
    "doses",
    [
        pa.array([Decimal("0.10"), Decimal("0.70")]),
        pd.Categorical(np.float32([0.1, 0.7])),
        np.float16([0.1, 0.7]),
    ],
    ids=["decimal", "categorical", "half"],
)
def test_other_types_of_number_answer_a_study_of_floats(formula, doses):
    floats = {"y": [1, 2], "dose": [0.1, 0.7]}
    plan = plan_study(draft_study(floats, formula))
    assert (
        read_rows(floats | {"dose": doses}, plan).rows.x.tolist() == read_rows(floats, plan).rows.x.tolist()
    )


def test_levels_that_were_written_out_from_single_precision_still_match():
    columns = {"y": {"range": [-9, 9]}, "dose": {"levels": np.float32([0.1, 0.2, 0.3]).tolist()}}
    plan = plan_study(make_study({"formula": "y ~ dose", "columns": columns}))
    assert read_rows(FAULTS / "doses_site_c.parquet", plan).rows.x.sum(axis=0).tolist() == [6, 2, 2]


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("ms")])
def test_a_date_after_9999_gets_one_line(tmp_path, kind):
    days = pa.array([0, 3_000_000], pa.date32()).cast(kind)
    pyarrow.parquet.write_table(pa.table({"y": [1, 2], "day": days}), tmp_path / "days.parquet")
    with pytest.raises(InputError, match="column 'day' has a date outside the years 1 to 9999"):
        fit("y ~ day", tmp_path / "days.parquet")
