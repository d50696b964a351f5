"""What the rows of a delimited file are. Both readers go by this, so that no row is lost by either."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, tee

from fedshot.errors import InputError
from fedshot.table.cells import fits_among_numbers
from fedshot.table.columns import Values

MAX_CELL = 1 << 22  # characters; it stops an open quotation mark from taking a whole file into memory
PADDING = " \t"
END_MARKS = "`\x1a"  # a line of these closes a table that was pasted from Markdown, or saved by DOS


@dataclass(frozen=True)
class Dialect:
    name: str  # of the file
    delimiter: str
    mark: str  # the decimal mark
    width: int  # fields in a row
    wanted: list[int]  # the positions to read
    numeric: list[int]  # those that start with numbers; any that does not go on so comes back as text
    lines_above: int  # the header, and any title


@dataclass(frozen=True)
class Body:
    """The rows below the header, without blank ones."""

    columns: list[Values]  # the wanted ones
    last_label: str  # the first cell of the last row, which tells a row of totals


def allow_long_cells() -> None:
    """The csv module has one limit for the whole process, so a higher one is left alone."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))


def read_records(lines: Iterable[str], dialect: Dialect) -> Iterator[list[str]]:
    """The cells of each row that is as wide as the header. Any other line must be empty, or it is refused."""
    to_parse, to_check = tee(islice(lines, dialect.lines_above, None))
    reader = csv.reader(to_parse, delimiter=dialect.delimiter)
    number = dialect.lines_above + 1  # of the line on which the next row starts
    try:
        for cells in reader:
            own_lines = list(islice(to_check, dialect.lines_above + reader.line_num + 1 - number))
            if len(own_lines) > 1:
                check_quotes(own_lines, number, dialect, rows_expected=1)
            if len(cells) == dialect.width:
                yield cells
            elif "".join(cells).strip(PADDING + END_MARKS):
                raise InputError(
                    f"{dialect.name}, line {number}: {dialect.delimiter.join(cells)[:60]!r} has "
                    f"{len(cells)} fields, and the header has {dialect.width}"
                )
            number += len(own_lines)
    except csv.Error:
        raise InputError(
            f"{dialect.name}, line {number}: a cell has over {MAX_CELL:,} characters, "
            "or a quotation mark is never closed"
        ) from None


def check_quotes(lines: list[str], number: int, dialect: Dialect, rows_expected: int) -> None:
    """Quotation marks have made one record of these lines. Refuse it if they are strays that hide rows."""
    lines = [line for line in lines if line.strip("\r\n")]
    if len(lines) < 2:
        return
    where = f"{dialect.name}, line {number}: a quotation mark in {lines[0].rstrip()[:60]!r}"
    try:
        next(csv.reader(lines, delimiter=dialect.delimiter, strict=True))
    except csv.Error:
        raise InputError(f"{where} is never closed; close or remove it") from None
    first, *others = (_cells_without_quotes(line, dialect) for line in lines)
    # The cell that a stray mark opens may hold delimiters, so its line may be wider than a row.
    rows = _is_row(first[: dialect.width], dialect) or _is_row(first[-dialect.width :], dialect)
    if rows + sum(_is_row(cells, dialect) for cells in others) > rows_expected:
        raise InputError(
            f"{where} takes the rows below it into one cell; close or remove it, "
            "or if those lines are one cell, save the table as Parquet"
        )


def is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip(PADDING)


def _cells_without_quotes(line: str, dialect: Dialect) -> list[str]:
    """As the line would be read if its unpaired quotation marks meant nothing."""
    delimiter = re.escape(dialect.delimiter)
    quoted_cell = rf'(?<![^{delimiter}])"(?:[^"]|"")*+"(?![^{delimiter}\r\n])'
    line = re.sub(quoted_cell, lambda cell: cell[0].replace(dialect.delimiter, " "), line)
    return line.replace('"', "").split(dialect.delimiter)


def _is_row(cells: list[str], dialect: Dialect) -> bool:
    """Prose may have as many commas as a row, but not a number wherever the table has one."""
    if len(cells) != dialect.width:
        return False
    return all(fits_among_numbers(cells[i].strip()) for i in dialect.numeric)
