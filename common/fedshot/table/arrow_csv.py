"""The rows of a large delimited file, read by Arrow.

Arrow cannot tell a stray quotation mark from a cell of several lines, nor name a line. So its reading stands
by itself only if every line became one row. Otherwise `read_records` goes through the file as well.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedshot.errors import InputError
from fedshot.table.arrow import open_file
from fedshot.table.arrow_columns import to_floats, to_labels
from fedshot.table.cells import MISSING
from fedshot.table.columns import Kind, Values, is_missing
from fedshot.table.file import File, not_text
from fedshot.table.records import MAX_CELL, PADDING, Body, Dialect, is_blank, read_records

TEXT = pa.dictionary(pa.int32(), pa.string())
COUNTED_AT_ONCE = 1 << 20  # bytes


def read_large(file: File, start: int, dialect: Dialect) -> Body:
    """The rows from the byte `start` on."""
    with ThreadPoolExecutor(1) as pool:
        lines = pool.submit(_count_lines, file, start)
        try:
            columns, first_cells = _parse(file, start, dialect, skip_ragged=False)
        except pa.ArrowInvalid:
            return _read_checked(file, start, dialect)
    if len(first_cells) != lines.result():
        return _read_checked(file, start, dialect, (columns, first_cells))

    # A row with none of the wanted values is either blank, or one to be counted as dropped.
    if np.logical_and.reduce([is_missing(values) for values in columns]).any():
        filler = f'{dialect.delimiter}{PADDING}"'.encode()
        if len(first_cells) != _count_lines(file, start, ignoring=filler):
            return _read_checked(file, start, dialect, (columns, first_cells))
    return Body(columns, _cell(first_cells, -1))


def _read_checked(
    file: File, start: int, dialect: Dialect, parsed: tuple[list[Values], pa.ChunkedArray] | None = None
) -> Body:
    with file.text() as lines:
        filled = ~np.fromiter(map(is_blank, read_records(lines, dialect)), bool)
    if not filled.any():
        return Body([np.empty(0) for _ in dialect.wanted], "")
    try:
        # Every ragged line is now known to be blank.
        columns, first_cells = parsed or _parse(file, start, dialect, skip_ragged=True)
    except pa.ArrowInvalid as error:
        if _failed_column(error) is not None:
            raise not_text(file.name) from None
        raise InputError(f"cannot read {file.name}: {error}") from None
    return Body([values[filled] for values in columns], _cell(first_cells, int(np.flatnonzero(filled)[-1])))


def _parse(
    file: File, start: int, dialect: Dialect, *, skip_ragged: bool
) -> tuple[list[Values], pa.ChunkedArray]:
    """The wanted columns, and the first. One that does not hold plain numbers is read again, as text."""
    types = {0: pa.binary()} | {i: pa.float64() if i in dialect.numeric else TEXT for i in dialect.wanted}
    reading = pyarrow.csv.ReadOptions(
        column_names=[str(i) for i in range(dialect.width)], block_size=MAX_CELL
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.delimiter,
        newlines_in_values=True,
        invalid_row_handler=(lambda row: "skip") if skip_ragged else None,
    )
    while True:
        converting = pyarrow.csv.ConvertOptions(
            column_types={str(i): kind for i, kind in types.items()},
            include_columns=[str(i) for i in types],
            null_values=list(MISSING),
            decimal_point=dialect.mark,
        )
        try:
            with pa.input_stream(open_file(file), "gzip" if file.gzipped else None) as stream:
                stream.read(start)
                arrays = pyarrow.csv.read_csv(stream, reading, parsing, converting).columns
            break
        except pa.ArrowInvalid as error:
            failed = _failed_column(error)
            if failed is None or types[failed] == TEXT:
                raise
            types[failed] = TEXT

    parsed = dict(zip(types, arrays, strict=True))
    first_cells = parsed[0]
    del arrays  # so that each column's memory is freed as soon as it is converted
    return [
        to_labels(parsed.pop(i), Kind.UNTYPED) if types[i] == TEXT else to_floats(parsed.pop(i))
        for i in dialect.wanted
    ], first_cells


def _failed_column(error: pa.ArrowInvalid) -> int | None:
    failed = re.match(r"In CSV column #(\d+)", str(error))
    return int(failed[1]) if failed else None


def _count_lines(file: File, start: int, ignoring: bytes = b"") -> int:
    """Those that are not empty, whichever line ends the file has."""
    lines, previous = 0, b"\n"
    with file.binary() as stream:
        stream.read(start)
        while block := stream.read(COUNTED_AT_ONCE):
            block = previous + (block.translate(None, ignoring) if ignoring else block)
            characters = np.frombuffer(block, np.uint8)
            ends = (characters == ord("\n")) | (characters == ord("\r"))
            lines += int(np.count_nonzero(ends[:-1] & ~ends[1:]))
            previous = block[-1:]
    return lines


def _cell(column: pa.ChunkedArray, row: int) -> str:
    value = column[row].as_py() if len(column) else ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
