"""Each row of a CSV file is used, counted as dropped, or named in a refusal, by both readers alike."""

import gzip
import random

import numpy as np
import pytest

from calls import FIXTURES
from fedshot import InputError, draft_study, fit
from fedshot.table import delimited, read_table
from fedshot.table.usable import UsableRows
from harness import error_line


def with_remarks(remarks, rows=40, end="\n"):
    """The remarks are by line number."""
    lines = [f"{line % 7},{line},{remarks.get(line, 'ok')}" for line in range(2, rows + 2)]
    return "\n".join(["y,x,remark", *lines]) + end


def rows_read(path):
    return draft_study(path, "y ~ x").workers


def test_stray_quotes_are_refused_by_line(save):
    with pytest.raises(InputError, match=r"line 12: a quotation mark in '0\.02,1\.55,\"big one'"):
        fit("y ~ x", save((FIXTURES / "faults" / "stray_quotes.csv").read_bytes()))


@pytest.mark.parametrize("end", ["\n", ""])
@pytest.mark.parametrize(
    "remarks",
    [{9: '"big'}, {9: '"big', 30: 'pipe 12"'}, {9: '"', 10: '"'}, {9: '"big, red', 10: '"ok"'}],
    ids=["never closed", "closed by inches", "ditto marks", "closed by the next cell"],
)
def test_a_quote_that_would_swallow_rows_is_refused_by_line(save, remarks, end):
    with pytest.raises(InputError, match="line 9: a quotation mark"):
        rows_read(save(with_remarks(remarks, end=end)))


@pytest.mark.parametrize(
    "pair",
    [
        'Ann,1,2,"big, red\nBo,3,4,pipe 12"',
        '"Lee, Ann",1,2,"big\nBo,3,4,pipe 12"',
        '"big,1,2,ok\npipe 12",3,4,"wet, cold"',
        '"big, red,1,2,ok\npipe 12",3,4,ok',
    ],
)
def test_a_comma_in_a_cell_does_not_hide_that_two_rows_became_one(save, pair):
    with pytest.raises(InputError, match="line 3: a quotation mark"):
        rows_read(save(f"name,y,x,remark\nCy,5,6,ok\n{pair}\nDi,7,9,ok\n"))


def test_a_quote_in_the_header_swallows_no_rows(save):
    with pytest.raises(InputError, match="line 1: a quotation mark"):
        rows_read(save(with_remarks({20: '12"'}).replace("remark", '"remark')))


@pytest.mark.parametrize("rows", [40_000, 600_000])
def test_an_open_quote_in_a_long_file_is_refused_by_line(tmp_path, rows):
    (tmp_path / "long.csv").write_text(with_remarks({112: '"big'}, rows, end=""))
    with pytest.raises(InputError, match=r"line 112: .*quotation mark"):
        rows_read(tmp_path / "long.csv")


@pytest.mark.parametrize(
    "remark",
    ['12" pipe', '"Ann\n1 High St, Leeds, UK"', '"a\n\n""b"", c\n"', "x" * 200_000],
    ids=["inches", "address", "paragraphs", "200 kB"],
)
def test_an_awkward_cell_in_an_unused_column_costs_no_row(save, remark):
    assert rows_read(save(with_remarks({3: remark, 30: remark}))) == 40


@pytest.mark.parametrize(
    "table",
    [
        'y,remark,x\n1,"seen, well\nno pain, home",2\n',
        'y,x,remark\n1,2,"seen\npain, 3, better"\n',
        'remark,y,x\n"pain, fever,\nbetter",1,2\n',
    ],
)
def test_prose_with_as_many_commas_as_a_row_is_one_cell(save, table):
    assert read_table(save(table), ["y", "x"]).numbers("x").tolist() == [2]


def test_a_row_with_only_unused_values_is_counted_and_keeps_its_place(save):
    fitted = fit("y ~ x", save(with_remarks({}) + ",,late\n,,\nNA,NA,\n3,4,ok\n"))
    assert (fitted.result.workers, fitted.dropped) == (41, 2)
    predicted = fitted.predict(save("y,x,remark\n1,5,a\n,,b\n1,6,c\n"))
    assert np.isnan(predicted).tolist() == [False, True, False]


def test_a_line_that_is_ragged_and_not_utf8_gets_one_line(tmp_path):
    (tmp_path / "large.csv").write_bytes(with_remarks({}, 60_000).encode() + b"1,caf\xe9\n")
    line = error_line("init", tmp_path / "large.csv", "--formula", "y ~ x", "-o", tmp_path / "s", status=2)
    assert "line 60002: " in line
    assert "has 2 fields" in line


NUMBERS = ["1", "-2.5", " 3 ", '"4"', "1e3", "+5", "−6", "", "NA", "null", ".", '""']
LEVELS = ["a", "b", " a", '"b"', "é", "NA", "", '"c;,d"']
REMARKS = [
    "",
    "ok",
    '12" pipe',
    '"a, b; c"',
    '"say ""hi"""',
    '"two\nlines"',
    '"a\r\n\r\nb"',
    "caf\udce9",
    "\0",
]
FAULTS = ['"', '"open', 'shut"', '"a"b', '" "', "oops", "\ufeff1", "inf", "\udcff", "a,b;c\td"]


def awkward_file(rng):
    """Its bytes, its number of rows, and whether it has no fault. Each row has a serial number."""
    delimiter, names = rng.choice(",;\t"), rng.sample(["y", "x", "level", "remark", "more", "serial"], 6)
    choices = {"y": NUMBERS, "x": NUMBERS, "level": LEVELS, "remark": REMARKS, "more": REMARKS}
    rows = [
        [rng.choice(choices.get(name, [str(serial)])) for name in names]
        for serial in range(rng.randint(1, 12))
    ]
    faults = rng.choice([0, 0, 1, 2, 3])
    for _ in range(faults):
        rng.choice(rows)[rng.choice([i for i in range(6) if names[i] != "serial"])] = rng.choice(FAULTS)
    lines = [delimiter.join(cells) for cells in rows]
    for _ in range(rng.choice([0, 0, 2])):
        lines.insert(rng.randint(0, len(lines)), rng.choice(["", "  ", delimiter * 5, f'""{delimiter * 5} ']))
    end = rng.choice(["\n", "\r\n", "\r"])
    text = rng.choice(["", "\ufeff", f"Title{end}{end}"]) + end.join([delimiter.join(names), *lines])
    return (text + rng.choice(["", end])).encode(errors="surrogateescape"), len(rows), not faults


def outcome(path):
    try:
        usable = UsableRows(read_table(path, ["y", "x"], ["level"]), ["y", "x"], {"level": ()})
        level = usable.labels("level")
        columns = [usable.numbers("y").tolist(), usable.numbers("x").tolist()]
        return len(usable) + usable.dropped, usable.note, columns, [level.texts[code] for code in level.codes]
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(4))
def test_both_readers_agree_and_no_row_vanishes(tmp_path, monkeypatch, seed):
    rng, path, refused = random.Random(seed), tmp_path / "awkward.csv", 0
    for _ in range(250):
        content, rows, faultless = awkward_file(rng)
        path.write_bytes(gzip.compress(content) if rng.random() < 0.1 else content)
        monkeypatch.setattr(delimited, "SMALL_BYTES", len(content) + 1)
        small = outcome(path)
        monkeypatch.setattr(delimited, "SMALL_BYTES", len(content))
        assert outcome(path) == small, content
        if isinstance(small, str):
            assert not faultless, (small, content)
            assert "line " in small or "data row " in small or "UTF-8" in small
            refused += 1
        else:
            assert small[0] == rows, content
    assert 50 < refused < 150
