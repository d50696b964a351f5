"""Tables as people save them, and the rows that a worker reads from them."""

import gzip
import io
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fedshot import InputError, draft_study, plan_study
from fedshot.protocol.reading import read_rows

CLEAN = """\
id,fuel_use,speed,road,ok
007,1.5,10,wet,1
7,2.25,-20,dry,0
007,3.5,30,dry,1
b,,40,wet,0
b,5.75,50,wet,0
"""
FORMULA = "ok ~ fuel_use + speed + road"
X = [[1, 1, 1.5, 10], [1, 0, 3.5, 30], [1, 0, 2.25, -20], [1, 1, 5.75, 50]]


def plan_of(source, formula=FORMULA):
    return plan_study(draft_study(source, formula, family="logistic", worker_column="id", method="average"))


def assert_clean(source):
    workers = read_rows(source, plan_of(source), "id")
    assert workers.ids.tolist() == [b"007", b"7", b"b"]
    assert workers.rows.counts.tolist() == [2, 1, 1]
    assert workers.rows.x.tolist() == X
    assert workers.rows.columns["response"].tolist() == [1, 1, 0, 0]
    assert (workers.dropped, workers.note) == (1, "dropped 1 of 5 rows for missing values: fuel_use (1)")


def outcomes(no, yes):
    return CLEAN.replace(",0\n", f",{no}\n").replace(",1\n", f",{yes}\n")


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),  # these bytes become a test id, which must not vary
    "byte-order mark": "\ufeff" + CLEAN.replace("id,", '"id",'),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\nb,,", "\n\n,,,,\n  \nb,,") + ",,,,\n\n",
    "title": "Fuel, by speed; été 2024\n\n,,,,\n" + CLEAN,
    "names": CLEAN.replace("fuel_use,speed", "Fuel Use , SPEED"),
    "padding": CLEAN.replace(",", " , "),
    "NA": CLEAN.replace("b,,", "b,NA,"),
    "typographic minus": CLEAN.replace("-", "−"),
    "yes and no": outcomes("No", "yes"),
    "true and false": outcomes("FALSE", "TRUE"),
    "plus and minus one": outcomes("-1", "+1"),
    "other bytes in an unused column": b"".join(line + b",caf\xe9\n" for line in CLEAN.encode().splitlines()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_reads_as_the_clean_file(save, form):
    assert_clean(save(SAVED[form]))


def test_frames_and_parquet_read_as_the_clean_file(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"id": str})
    frame.to_parquet(tmp_path / "table.parquet")
    arrow = pa.Table.from_pandas(frame)
    in_chunks = pa.concat_tables([arrow.slice(0, 2), arrow.slice(2)])
    arrays = {name: frame[name].to_numpy() for name in frame}
    frames = [frame, frame.convert_dtypes(), frame.astype(object), pl.from_arrow(arrow)]
    for source in [*frames, arrow, in_chunks, arrays, tmp_path / "table.parquet"]:
        assert_clean(source)


def test_standard_input(save, monkeypatch):
    plan = plan_of(save(CLEAN))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAVED["gzip"])))
    assert read_rows("-", plan, "id").rows.x.tolist() == X


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,fuel_use,speed,road,ok\n", "no rows"),
        (CLEAN.replace("speed", "sped"), "unknown column 'speed'; did you mean 'sped'"),
        (CLEAN.replace("\n", ",speed\n"), "2 columns are called 'speed'"),
        (CLEAN + "c,1\n", "'c,1' has 2 fields"),
        (CLEAN.replace("\n", ",a\n").replace("1,a", '1,"a', 1), "quotation mark .* never closed"),
        (CLEAN + "Total,13,110,,\n", "holds totals"),
        (CLEAN.replace(",30,", ",#DIV/0!,"), "column 'speed', data row 3: '#DIV/0!' is not a number"),
        (CLEAN.replace(",30,", ",T,"), "column 'speed', data row 3: 'T' is not a number"),
        (CLEAN.replace(",30,", ',"1,030",'), "'1,030' is not a number; .* thousands"),
        (CLEAN.replace(",", ";").replace(".", ",").replace(";30;", ";1.030;"), "'1.030' is not a number"),
        (CLEAN.replace(",30,", ",inf,"), "column 'speed', data row 3: inf is not finite"),
        (CLEAN.replace(",30,", ",300,"), "speed is 300, outside the study's range of -20 to 50"),
        (CLEAN.replace("30,dry", "30,icy"), "column 'road', data row 3: .*'icy'"),
        (CLEAN.replace("dry,1", "dry,2"), "column 'ok', data row 3: the response is 2, and must be 0 or 1"),
        (CLEAN.replace("\n7,", f"\n{'7' * 65},"), "column 'id', data row 2: .* 64 bytes"),
        (CLEAN.replace("wet", "").replace("dry", "NA"), r"no usable rows.* road \(5\)"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.replace("dry", "séc").encode("latin-1"), "UTF-8"),
        (b"PK\3\4....", "save the table as CSV"),
        (SAVED["gzip"][:-20], "cannot read"),
    ],
)
def test_a_worker_names_the_file_and_the_fault(save, content, message):
    plan = plan_of(save(CLEAN))
    with pytest.raises(InputError, match=message) as caught:
        read_rows(save(content), plan, "id")
    assert "tablé.csv" in str(caught.value)


def test_a_stray_word_does_not_turn_numbers_into_a_category(save):
    with pytest.raises(InputError, match="'about 30' is not a number"):
        plan_of(save(CLEAN.replace(",30,", ",about 30,")))


def test_a_slip_does_not_become_a_level():
    table = {"y": np.arange(20.0), "road": ["wet"] * 10 + ["dry"] * 9 + ["Dry"]}
    with pytest.raises(InputError, match="'Dry' looks like a slip for 'dry'"):
        draft_study(table, "y ~ road")
    assert draft_study(table, "y ~ C(road, levels=['dry', 'Dry', 'wet'])").columns["road"].counts == (
        9,
        1,
        10,
    )


def test_a_worker_may_lack_a_level_or_spell_a_number_otherwise():
    plan = plan_study(draft_study({"y": [1, 2, 3], "month": [10, 2, 1]}, "y ~ C(month)", method="average"))
    site = read_rows({"y": [2.0, 3.0], "month": [10.0, 10.0]}, plan, one_worker=True)
    assert (site.rows.x.tolist(), site.rows.counts.tolist()) == ([[1, 0, 1]] * 2, [2])


def test_versions_that_are_equal_as_numbers_are_not_merged():
    table = {"y": np.arange(6.0), "firmware": ["1.1", "1.10", "1.10", "2", "2.0", "2"]}
    with pytest.raises(InputError, match=r"'1\.10' is the same number as '1\.1'"):
        draft_study(table, "y ~ C(firmware)")
    study = draft_study(table, "y ~ C(firmware, levels=['1.1', '1.10', '2'])", method="average")
    assert read_rows(table, plan_study(study)).rows.x.sum(axis=0).tolist() == [6, 2, 3]


def test_levels_with_decimal_commas_are_those_of_the_clean_file(save):
    clean = "y,dose\n" + "1.5,10\n2.5,0.5\n3.5,2\n" * 9
    plan = plan_study(draft_study(save(clean), "y ~ C(dose)", method="average"))
    european = save(clean.replace(",", ";").replace(".", ","))
    assert draft_study(european, "y ~ C(dose)").columns["dose"].levels == ("0.5", "2", "10")
    assert read_rows(european, plan).rows.x[:3].tolist() == [[1, 0, 1], [1, 0, 0], [1, 1, 0]]


def test_ids_are_row_numbers_that_survive_dropped_rows():
    table = {"y": np.where(np.arange(1200) == 4, np.nan, np.arange(1200.0))}
    ids = read_rows(table, plan_study(draft_study(table, "y ~ 1", method="average"))).ids
    assert ids.tolist() == [b"%d" % row for row in range(1, 1201) if row != 5]


def test_whole_ids_that_pandas_made_floats_match_the_file():
    table = pd.DataFrame({"y": [1, 2, 3], "id": [12, None, 3]})
    assert read_rows(table, plan_study(draft_study(table, "y ~ 1")), "id").ids.tolist() == [b"12", b"3"]


def test_a_fault_far_into_a_large_file(tmp_path):
    path = tmp_path / "large.csv"
    text = "y,x,note\n" + "".join(f'{i % 97},{i}.5,"a\nb"\n' for i in range(300_000))
    path.write_text(text)
    plan = plan_study(draft_study(path, "y ~ x", method="average"))
    np.testing.assert_array_equal(read_rows(path, plan).rows.x[:, 1], np.arange(300_000) + 0.5)
    path.write_text(text + "1,oops,\n")
    with pytest.raises(InputError, match="data row 300001: 'oops'"):
        read_rows(path, plan)


@pytest.mark.parametrize(("copies", "imported"), [(1, set()), (10_000, {"pyarrow"})])
def test_a_worker_imports_nothing_heavy(tmp_path, copies, imported):
    header, rows = SAVED["yes and no"].split("\n", 1)
    path = tmp_path / "table.csv"
    path.write_text(f"{header}\n{rows * copies}")
    (tmp_path / "plan").write_bytes(plan_of(path).data)
    script = """
import sys
from fedshot.protocol.reading import read_rows
from fedshot.protocol.plan import Plan
read_rows(sys.argv[1], Plan.from_bytes(open(sys.argv[2], "rb").read()), "id")
print({"pandas", "scipy", "formulaic", "pyarrow"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, path, tmp_path / "plan"]
    assert subprocess.check_output(command, text=True) == f"{imported}\n"
