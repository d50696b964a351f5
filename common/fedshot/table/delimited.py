"""CSV and its relatives, as people save them.

Python's csv module finds the header, and reads on if the file is small. Arrow reads the rows of a large one:
it is many times as fast, but loading it takes 30 MB, which a worker with a few rows should not need.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from fedshot.errors import InputError
from fedshot.table.cells import clean, decimal_mark, fits_among_numbers, loosely, to_number, to_numbers
from fedshot.table.columns import Labels, Values, find_columns
from fedshot.table.file import File, not_text
from fedshot.table.records import Body, Dialect, allow_long_cells, check_quotes, is_blank, read_records

DELIMITERS = ",;\t|"
SMALL_BYTES = 1 << 19
HEAD_LINES = 50  # the header must be among these
SAMPLE_LINES = 200  # these show the decimal mark, and which columns hold numbers
NOT_UTF8 = re.compile("[\udc80-\udcff]")
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt):?", re.IGNORECASE)


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    lines: slice  # of the file


def read_delimited(
    file: File, wanted: Collection[str], as_text: Collection[str]
) -> tuple[dict[str, Values], str]:
    """The wanted columns, without blank rows, and the file's decimal mark."""
    allow_long_cells()
    with file.binary() as stream:
        head = stream.read(SMALL_BYTES)
    lines = io.StringIO(head.decode(errors="surrogateescape"), newline="").readlines()
    top = [line.lstrip("\ufeff") for line in lines[:HEAD_LINES]]
    header = _find_header(file.name, top, wanted)
    positions = find_columns(file.name, header.names, wanted)
    maybe_numeric = [position for column, position in positions.items() if column not in as_text]
    dialect = _find_dialect(file.name, lines, header, list(positions.values()), maybe_numeric)
    check_quotes(top[header.lines], header.lines.start + 1, dialect, rows_expected=0)

    if len(head) < SMALL_BYTES:
        body = _read_small(lines, dialect)
    else:
        from fedshot.table.arrow_csv import read_large

        # From the header's line end on, or Arrow would take the first row for the start of a file.
        above = "".join(lines[: dialect.lines_above]).rstrip("\r\n")
        body = read_large(file, len(above.encode(errors="surrogateescape")), dialect)
    if not len(body.columns[0]):
        raise InputError(f"{file.name} has a header and no rows")
    _refuse_totals(body, dialect, maybe_numeric)
    return dict(zip(positions, body.columns, strict=True)), dialect.mark


def _find_header(name: str, lines: list[str], wanted: Collection[str]) -> Header:
    """The row, under any delimiter, that names the most wanted columns."""
    keys = {loosely(column) for column in wanted}

    def named(header: Header) -> int:
        return len(keys.intersection(map(loosely, header.names)))

    def candidates() -> Iterator[Header]:
        for delimiter in DELIMITERS:
            reader, start = csv.reader(lines, delimiter=delimiter), 0
            for row in reader:
                header = Header([clean(cell) for cell in row], delimiter, slice(start, reader.line_num))
                start = reader.line_num
                if any(header.names):
                    yield header
                if named(header) == len(keys) and len(header.names) > 1:
                    return

    best = max(candidates(), key=lambda header: (named(header), sum(map(bool, header.names))), default=None)
    if best is None:
        raise InputError(f"{name} is empty")
    top = "".join(lines[: best.lines.stop])
    if named(best) < len(keys) and ("\0" in top or NOT_UTF8.search(top)):
        raise not_text(name)
    return best


def _find_dialect(
    name: str, lines: list[str], header: Header, wanted: list[int], maybe_numeric: list[int]
) -> Dialect:
    above = header.lines.stop
    sample = list(csv.reader(lines[above : above + SAMPLE_LINES], delimiter=header.delimiter))
    cells = {i: [row[i].strip() for row in sample if i < len(row)] for i in maybe_numeric}
    usual_mark = "," if header.delimiter == ";" else "."
    return Dialect(
        name=name,
        delimiter=header.delimiter,
        mark=decimal_mark((cell for column in cells.values() for cell in column), usual_mark),
        width=len(header.names),
        wanted=wanted,
        numeric=[i for i, column in cells.items() if all(map(fits_among_numbers, column))],
        lines_above=above,
    )


def _read_small(lines: list[str], dialect: Dialect) -> Body:
    rows = [cells for cells in read_records(lines, dialect) if not is_blank(cells)]
    columns: list[Values] = []
    for position in dialect.wanted:
        labels = Labels.of(cells[position] for cells in rows)
        if NOT_UTF8.search("".join(labels.texts)):
            raise not_text(dialect.name)
        numbers = [to_number(text, dialect.mark) for text in labels.texts if position in dialect.numeric]
        columns.append(labels.as_numbers(numbers) if numbers and None not in numbers else labels)
    return Body(columns, rows[-1][0] if rows else "")


def _refuse_totals(body: Body, dialect: Dialect, maybe_numeric: list[int]) -> None:
    label = clean(body.last_label)
    if len(body.columns[0]) <= 2 or not TOTAL.fullmatch(label):
        return
    for position, values in zip(dialect.wanted, body.columns, strict=True):
        if position in maybe_numeric:
            if isinstance(values, Labels):
                values = values.as_numbers(to_numbers(values.texts, dialect.mark))
            if np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-3):
                raise InputError(
                    f"{dialect.name}: the last row, {label!r}, holds totals and not data; remove it"
                )
