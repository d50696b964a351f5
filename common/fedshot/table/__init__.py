"""The one place where tables are read: from files, standard input or memory."""

import csv
import os
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.table.cells import is_missing_number, looks_like_date, looks_numeric, to_numbers
from fedshot.table.columns import Kind, Labels, Values
from fedshot.table.delimited import read_delimited
from fedshot.table.file import PARQUET, ZIP, File

# A path, "-" for standard input, a pandas, polars or Arrow table, a dict of arrays, or a `Table`.
Source: TypeAlias = Any

IN_MEMORY = "the table"


@dataclass(frozen=True)
class Table:
    name: str  # for messages
    columns: dict[str, Values]
    mark: str = "."  # the decimal mark

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def error(self, column: str, row: int, problem: str) -> InputError:
        return InputError(f"{self.name}, column {column!r}, data row {row + 1}: {problem}")

    def labels(self, column: str) -> Labels:
        values = self.columns[column]
        return values if isinstance(values, Labels) else Labels.of_floats(values)

    def numbers(self, column: str) -> Floats:
        """NaN where missing. Yes and no, or true and false, are 1 and 0."""
        values = self.columns[column]
        if not isinstance(values, Labels):
            return values
        numbers = to_numbers(values.texts, self.mark)
        bad = np.array([*(number is None for number in numbers), False])[values.codes]
        if bad.any():
            row = int(bad.argmax())
            text = values.texts[values.codes[row]]
            raise self.error(column, row, f"{text[:60]!r} is not a number{_hint(text)}")
        return values.as_numbers(numbers)

    def holds_categories(self, column: str) -> bool:
        """As its type says. Without one, mostly numbers are numbers, and their stray text is a fault."""
        values = self.columns[column]
        if not isinstance(values, Labels):
            return False
        if values.kind in (Kind.TEXT, Kind.CATEGORIES):
            return True
        sides = [0 if is_missing_number(text) else -1 if looks_numeric(text) else 1 for text in values.texts]
        return bool(values.counts() @ sides > 0)


def read_table(source: Source, numbers: Collection[str], labels: Collection[str] = ()) -> Table:
    """Only the named columns. Those in `labels` keep their text, so that 007 is not 7."""
    if isinstance(source, Table):
        return source
    wanted = list(dict.fromkeys([*numbers, *labels]))
    if not isinstance(source, str | os.PathLike):
        from fedshot.table.arrow import read_frame

        return Table(IN_MEMORY, read_frame(IN_MEMORY, source, wanted, labels))
    try:
        file = File.open(os.fspath(source))
        if file.start == ZIP:
            raise InputError(f"{file.name} is a workbook or a zip archive; save the table as CSV")
        if file.start == PARQUET:
            from fedshot.table.arrow import read_parquet

            return Table(file.name, read_parquet(file, wanted, labels))
        return Table(file.name, *read_delimited(file, wanted, labels))
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}") from None


def _hint(text: str) -> str:
    if looks_like_date(text):
        return "; for a trend over dates, use a column of days since a fixed date"
    return "; write numbers without units or thousands separators" if looks_numeric(text) else ""
