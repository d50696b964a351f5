"""CSV and its relatives, as people save them.

Python's csv module finds the header, and reads on if the file is small. Arrow reads the rows of a large one:
it is many times as fast, but loading it takes 30 MB, which a worker with a few rows should not need.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np

from fedshot.errors import InputError
from fedshot.table.cells import clean, decimal_mark, looks_numeric, loosely, to_number
from fedshot.table.columns import Labels, Values, find_columns, is_missing
from fedshot.table.dialect import Body, Dialect
from fedshot.table.file import File, not_text

DELIMITERS = ",;\t|"
SMALL_BYTES = 1 << 19
HEAD_LINES = 50  # the header must be among these
SAMPLE_LINES = 200  # these show the decimal mark
NOT_UTF8 = re.compile("[\udc80-\udcff]")
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt):?", re.IGNORECASE)


def read_delimited(
    file: File, wanted: Collection[str], as_text: Collection[str]
) -> tuple[dict[str, Values], str]:
    """The wanted columns, without blank rows, and the file's decimal mark."""
    head = file.head(SMALL_BYTES)
    lines = io.StringIO(head.decode(errors="surrogateescape"), newline="").readlines()
    header, delimiter, above = _find_header(file.name, lines[:HEAD_LINES], wanted)
    positions = find_columns(file.name, header, wanted)
    numeric = [position for column, position in positions.items() if column not in as_text]
    sample = csv.reader(lines[above : above + SAMPLE_LINES], delimiter=delimiter)
    numbers = (row[i].strip() for row in sample for i in numeric if i < len(row))
    mark = decimal_mark(numbers, "," if delimiter == ";" else ".")

    dialect = Dialect(file.name, delimiter, mark, len(header), list(positions.values()), numeric)
    if len(head) < SMALL_BYTES:
        body = _read_small(lines[above:], dialect)
    else:
        from fedshot.table.arrow import read_csv

        body = read_csv(file, len("".join(lines[:above]).encode(errors="surrogateescape")), dialect)
    return dict(zip(positions, _data_rows(body, dialect), strict=True)), mark


def _find_header(name: str, lines: list[str], wanted: Collection[str]) -> tuple[list[str], str, int]:
    """The row, under any delimiter, that names the most wanted columns, and the lines up to its end."""
    keys = {loosely(column) for column in wanted}

    def candidates() -> Iterator[tuple[int, list[str], str, int]]:
        for delimiter in DELIMITERS:
            reader = csv.reader((line.lstrip("\ufeff") for line in lines), delimiter=delimiter)
            for header in filter(any, ([clean(cell) for cell in row] for row in reader)):
                named = len(keys.intersection(map(loosely, header)))
                yield named, header, delimiter, reader.line_num
                if named == len(keys) and len(header) > 1:
                    return

    best = max(candidates(), key=lambda found: (found[0], sum(map(bool, found[1]))), default=None)
    if best is None:
        raise InputError(f"{name} is empty")
    named, header, delimiter, above = best
    if named < len(keys) and ("\0" in (top := "".join(lines[:above])) or NOT_UTF8.search(top)):
        raise not_text(name)
    return header, delimiter, above


def _read_small(lines: list[str], dialect: Dialect) -> Body:
    kept = [*dialect.wanted, 0, -1]
    rows = []
    for row in csv.reader(lines, delimiter=dialect.delimiter):
        if len(row) == dialect.width:
            rows.append([row[i] for i in kept])
        elif fault := dialect.ragged(dialect.delimiter.join(row), len(row)):
            raise fault
    if not rows:
        raise InputError(f"{dialect.name} has a header and no rows")

    *wanted, first, last = zip(*rows, strict=True)
    columns: list[Values] = []
    for position, cells in zip(dialect.wanted, wanted, strict=True):
        labels = Labels.of(cells)
        if NOT_UTF8.search("".join(labels.texts)):
            raise not_text(dialect.name)
        numbers = [to_number(text, dialect.mark) if looks_numeric(text) else None for text in labels.texts]
        columns.append(
            labels.as_numbers(numbers) if position in dialect.numeric and None not in numbers else labels
        )
    return Body(columns, first.__getitem__, last[-1])


def _data_rows(body: Body, dialect: Dialect) -> list[Values]:
    """Blank rows are no rows. A row of totals, or rows that a quotation mark swallowed, are faults."""
    swallowed = islice(body.last_cell.splitlines(), 1, None)
    if (
        any(line.count(dialect.delimiter) == dialect.width - 1 for line in swallowed)
        and body.last_cell[-1] in "\r\n"
    ):
        raise InputError(f"{dialect.name}: the quotation mark before {body.last_cell[:40]!r} is never closed")

    filled = ~np.logical_and.reduce([is_missing(values) for values in body.columns])
    for row in np.flatnonzero(~filled).tolist():
        filled[row] = bool(clean(body.first_cell(row)))
    columns = body.columns if filled.all() else [values[filled] for values in body.columns]

    if filled.sum() > 2 and TOTAL.fullmatch(
        label := clean(body.first_cell(np.flatnonzero(filled)[-1].item()))
    ):
        numeric = (values for values in columns if not isinstance(values, Labels))
        if any(np.isclose(values[-1], np.nansum(values[:-1]), rtol=1e-3) for values in numeric):
            raise InputError(f"{dialect.name}: the last row, {label!r}, holds totals and not data; remove it")
    return columns
