"""CSV and its relatives, as people save them. Arrow parses the rows; this finds where they start."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedshot.cells import MISSING, clean, decimal_mark, loosely
from fedshot.columns import Labels, Values, find_columns, from_arrow, is_missing
from fedshot.errors import InputError

DELIMITERS = ",;\t|"
HEAD_BYTES = 1 << 17  # the header must end within these
HEAD_ROWS = 50  # and be among these
SAMPLE_ROWS = 200
TEXT = pa.dictionary(pa.int32(), pa.string())
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt):?", re.IGNORECASE)

Opener = Callable[[], pa.NativeFile]


@dataclass(frozen=True)
class Head:
    header: list[str]
    delimiter: str
    start: int  # the byte at which the rows start
    sample: list[list[str]]  # the first rows
    whole: bool  # the file has no more than HEAD_BYTES


def read_delimited(
    name: str, open_stream: Opener, wanted: Collection[str], as_text: Collection[str]
) -> tuple[dict[str, Values], str]:
    """The wanted columns, without blank rows, and the file's decimal mark."""
    head = _read_head(name, open_stream, wanted)
    positions = find_columns(name, head.header, wanted)
    numeric = [position for column, position in positions.items() if column not in as_text]
    sample = (row[i].strip() for row in head.sample for i in numeric if i < len(row))
    mark = decimal_mark(sample, "," if head.delimiter == ";" else ".")

    # The first column is read in any case: it tells a blank row or a row of totals from a row of data.
    types = {0: pa.binary()} | {i: pa.float64() if i in numeric else TEXT for i in positions.values()}
    parsed = _parse(name, open_stream, head, types, mark)
    first = parsed[0]
    columns = {column: from_arrow(parsed.pop(i), as_text=False) for column, i in positions.items()}

    filled = np.ones(len(first), bool)
    for row in np.flatnonzero(np.logical_and.reduce([is_missing(values) for values in columns.values()])):
        filled[row] = bool(_cell(first, row))
    if not filled.all():
        columns = {column: values[filled] for column, values in columns.items()}
    if filled.any():
        _refuse_totals(name, _cell(first, np.flatnonzero(filled)[-1]), columns)
    return columns, mark


def _read_head(name: str, open_stream: Opener, wanted: Collection[str]) -> Head:
    """The header is the row, under any delimiter, that names the most of the wanted columns."""
    with open_stream() as stream:
        data = stream.read(HEAD_BYTES)
    lines = io.StringIO(data.decode(errors="surrogateescape"), newline="").readlines()
    keys = {loosely(column) for column in wanted}

    def candidates() -> Iterator[tuple[int, int, str, int, list[str]]]:
        for delimiter in DELIMITERS:
            reader = csv.reader((line.lstrip("\ufeff") for line in lines), delimiter=delimiter)
            for row in islice(reader, HEAD_ROWS):
                header = [clean(cell) for cell in row]
                if any(header):
                    named = len(keys.intersection(map(loosely, header)))
                    yield named, sum(map(bool, header)), delimiter, reader.line_num, header
                    if named == len(keys) and len(header) > 1:
                        return

    best = max(candidates(), key=lambda candidate: candidate[:2], default=None)
    if best is None:
        raise InputError(f"{name} is empty")
    named, _, delimiter, line, header = best
    if named < len(keys) and re.search("[\0\udc80-\udcff]", "".join(lines[:line])):
        raise _not_text(name)
    sample = list(islice(csv.reader(lines[line:], delimiter=delimiter), SAMPLE_ROWS))
    start = len("".join(lines[:line]).encode(errors="surrogateescape"))
    return Head(header, delimiter, start, sample, len(data) < HEAD_BYTES)


def _parse(
    name: str, open_stream: Opener, head: Head, types: dict[int, pa.DataType], mark: str
) -> dict[int, pa.ChunkedArray]:
    """A column that turns out not to hold plain numbers is read again, as text."""
    if head.whole and not head.sample:
        raise InputError(f"{name} has a header and no rows")
    ragged: list[str] = []

    def odd_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f"{head.delimiter} \t`\x1a"):
            return "skip"
        fields = f"{row.actual_columns} fields, and the header has {len(head.header)}"
        ragged.append(f"the line {row.text[:60]!r} has {fields}")
        return "error"

    reading = pyarrow.csv.ReadOptions(
        column_names=[str(i) for i in range(len(head.header))], use_threads=not head.whole, block_size=1 << 22
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=head.delimiter, newlines_in_values=True, invalid_row_handler=odd_row
    )
    # Arrow's own allocator is faster on large files, but takes megabytes on the smallest.
    pool = pa.system_memory_pool() if head.whole else None
    while True:
        converting = pyarrow.csv.ConvertOptions(
            column_types={str(i): kind for i, kind in types.items()},
            include_columns=[str(i) for i in types],
            null_values=list(MISSING),
            decimal_point=mark,
        )
        try:
            with open_stream() as stream:
                stream.read(head.start)
                table = pyarrow.csv.read_csv(stream, reading, parsing, converting, pool)
            return dict(zip(types, table.columns, strict=True))
        except pa.ArrowInvalid as error:
            failed = re.match(r"In CSV column #(\d+)", str(error))
            if not failed:
                raise InputError(f"{name}: {ragged[0] if ragged else error}") from None
            if types[int(failed[1])] == TEXT:
                raise _not_text(name) from None
            types = types | {int(failed[1]): TEXT}


def _cell(column: pa.ChunkedArray, row: int | np.intp) -> str:
    value = column[int(row)].as_py()
    return clean(value.decode(errors="replace") if isinstance(value, bytes) else str(value or ""))


def _refuse_totals(name: str, last_label: str, columns: dict[str, Values]) -> None:
    if TOTAL.fullmatch(last_label) and any(
        not isinstance(values, Labels)
        and len(values) > 2
        and np.isclose(values[-1], np.nansum(values[:-1]), 1e-3)
        for values in columns.values()
    ):
        raise InputError(f"{name}: the last row, {last_label!r}, holds totals and not data; remove it")


def _not_text(name: str) -> InputError:
    return InputError(f"{name} is neither Parquet nor UTF-8 text; save it as CSV in UTF-8")
