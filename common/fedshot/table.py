"""The one place where tables are read: from files, standard input or memory."""

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from fedshot.arrays import Floats
from fedshot.cells import decimal_mark, looks_numeric, to_number
from fedshot.columns import Labels, Values, find_columns, from_arrow
from fedshot.delimited import Opener, read_delimited
from fedshot.errors import InputError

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
        return values if isinstance(values, Labels) else _labels_of(values)

    def numbers(self, column: str) -> Floats:
        """NaN where missing. Yes and no, or true and false, are 1 and 0."""
        values = self.columns[column]
        if not isinstance(values, Labels):
            return values
        mark = decimal_mark(values.texts, self.mark)
        numbers = [to_number(text, mark) for text in values.texts]
        bad = np.array([*(number is None for number in numbers), False])[values.codes]
        if bad.any():
            row = int(bad.argmax())
            text = values.texts[values.codes[row]]
            hint = "; write numbers without units or thousands separators" if looks_numeric(text) else ""
            raise self.error(column, row, f"{text[:60]!r} is not a number{hint}")
        return np.array([*numbers, np.nan], np.float64)[values.codes]

    def holds_categories(self, column: str) -> bool:
        """A column of mostly numbers does not: its stray text is a fault, to be named."""
        values = self.columns[column]
        if not isinstance(values, Labels):
            return False
        counts = values.counts()
        numeric = np.array([looks_numeric(text) for text in values.texts], bool)
        return values.declared or bool(2 * counts[numeric].sum() < counts.sum())


def read_table(source: Source, numbers: Collection[str], labels: Collection[str] = ()) -> Table:
    """Only the named columns. Those in `labels` keep their text, so that 007 is not 7."""
    if isinstance(source, Table):
        return source
    wanted = list(dict.fromkeys([*numbers, *labels]))
    if not isinstance(source, str | os.PathLike):
        return Table(IN_MEMORY, _from_memory(source, wanted, labels))

    name, open_file = _opener(os.fspath(source))
    try:
        with open_file() as file:
            magic = file.read(4)
        if magic == b"PAR1":
            return Table(name, _from_parquet(name, open_file, wanted, labels))
        if magic == b"PK\3\4":
            raise InputError(f"{name} is a workbook or a zip archive; save the table as CSV")
        compression = "gzip" if magic.startswith(b"\x1f\x8b") else None
        return Table(
            name, *read_delimited(name, lambda: pa.input_stream(open_file(), compression), wanted, labels)
        )
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {name}: {error}") from None


def _opener(path: str) -> tuple[str, Opener]:
    """A pipe can be read only once, so its bytes are kept."""
    if path == "-":
        name, data = "standard input", sys.stdin.buffer.read()
    else:
        try:
            with Path(path).open("rb") as file:
                if file.seekable():
                    return path, lambda: pa.OSFile(os.fsencode(path))
                name, data = path, file.read()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
    return name, lambda: pa.BufferReader(data)


def _from_parquet(
    name: str, open_file: Opener, wanted: list[str], labels: Collection[str]
) -> dict[str, Values]:
    from pyarrow.parquet import ParquetFile

    with open_file() as file:
        parquet = ParquetFile(file)
        header = parquet.schema_arrow.names
        own = {column: header[i] for column, i in find_columns(name, header, wanted).items()}
        table = parquet.read(list(set(own.values())))
    return {column: _convert(name, column, table[own[column]], column in labels) for column in wanted}


def _from_memory(source: Any, wanted: list[str], labels: Collection[str]) -> dict[str, Values]:
    if isinstance(source, Mapping):
        header = list(source)
    elif hasattr(source, "__arrow_c_stream__"):
        header = list(source.column_names if hasattr(source, "column_names") else source.columns)
    else:
        raise InputError(
            f"expected a path, a data frame or a dict of arrays, and got {type(source).__name__}"
        )
    positions = find_columns(IN_MEMORY, [str(name) for name in header], wanted)
    columns = {
        name: _convert(IN_MEMORY, name, source[header[i]], name in labels) for name, i in positions.items()
    }
    if len({len(values) for values in columns.values()}) > 1:
        raise InputError("the table's columns have different lengths")
    return columns


def _convert(source: str, name: str, column: Any, as_text: bool) -> Values:
    is_pandas = hasattr(column, "iloc")
    try:
        if hasattr(column, "__arrow_c_stream__") and not is_pandas:
            array = pa.chunked_array(column)
        else:
            array = _to_arrow(column)
        declared = pa.types.is_dictionary(array.type) and (is_pandas or array.type.ordered)
        return from_arrow(array, as_text, declared)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"{source}: column {name!r} holds neither numbers nor text: {error}") from None


def _to_arrow(values: Any) -> pa.ChunkedArray:
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # a mix of numbers and text
        array = pa.array([None if value is None else str(value) for value in values])
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _labels_of(numbers: Floats) -> Labels:
    distinct, codes = np.unique(numbers, return_inverse=True)
    texts = [str(number) for number in distinct[~np.isnan(distinct)].tolist()]
    return Labels(np.where(np.isnan(numbers), -1, codes), texts, from_floats=True)
