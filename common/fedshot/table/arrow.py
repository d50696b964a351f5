"""Tables that Arrow reads: large CSV files, Parquet, and data frames.

Arrow's own conversions to numpy import pandas, so arrays are read from their buffers.
"""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.table.cells import MISSING
from fedshot.table.columns import Labels, Values, find_columns
from fedshot.table.dialect import Body, Dialect
from fedshot.table.file import File, not_text

TEXT = pa.dictionary(pa.int32(), pa.string())


def read_csv(file: File, start: int, dialect: Dialect) -> Body:
    """The rows from the byte `start` on."""
    types = dict.fromkeys([0, dialect.width - 1], pa.binary())
    types |= {i: pa.float64() if i in dialect.numeric else TEXT for i in dialect.wanted}
    parsed = _parse(file, start, dialect, types)
    first, last = parsed[0], parsed[dialect.width - 1]
    columns = [_values(parsed.pop(i), as_text=False) for i in dialect.wanted]
    return Body(columns, lambda row: _cell(first, row), _cell(last, -1) if len(last) else "")


def read_parquet(file: File, wanted: list[str], as_text: Collection[str]) -> dict[str, Values]:
    from pyarrow.parquet import ParquetFile

    try:
        with _open(file) as stream:
            parquet = ParquetFile(stream)
            header = parquet.schema_arrow.names
            columns: dict[str, Values] = {}
            for column, position in find_columns(file.name, header, wanted).items():
                # One at a time, so that Arrow's copy of the whole table is never held.
                columns |= read_frame(file.name, parquet.read([header[position]]), [column], as_text)
            return columns
    except pa.ArrowException as error:
        raise InputError(f"cannot read {file.name}: {error}") from None


def read_frame(name: str, frame: Any, wanted: list[str], as_text: Collection[str]) -> dict[str, Values]:
    if isinstance(frame, Mapping):
        header = list(frame)
    elif hasattr(frame, "column_names"):
        header = frame.column_names
    elif hasattr(frame, "__arrow_c_stream__") and hasattr(frame, "columns"):
        header = list(frame.columns)
    else:
        raise InputError(f"expected a path, a data frame or a dict of arrays, and got {type(frame).__name__}")

    columns = {}
    for column, position in find_columns(name, [str(title) for title in header], wanted).items():
        cells = frame[header[position]]
        is_pandas = hasattr(cells, "iloc")
        # Its levels may be intervals, which Arrow would take apart.
        if is_pandas and cells.dtype == "category":
            cells = cells.cat.rename_categories(str)
        try:
            streams = hasattr(cells, "__arrow_c_stream__") and not is_pandas
            array = pa.chunked_array(cells) if streams else _to_arrow(cells)
            declared = pa.types.is_dictionary(array.type) and (is_pandas or array.type.ordered)
            columns[column] = _values(array, column in as_text, declared)
        except (pa.ArrowException, TypeError) as error:
            raise InputError(f"{name}: column {column!r} holds neither numbers nor text: {error}") from None
    if len({len(values) for values in columns.values()}) > 1:
        raise InputError(f"{name} has columns of different lengths")
    return columns


def _open(file: File) -> pa.NativeFile:
    return pa.OSFile(os.fsencode(file.name)) if file.content is None else pa.BufferReader(file.content)


def _parse(file: File, start: int, dialect: Dialect, types: dict[int, Any]) -> dict[int, pa.ChunkedArray]:
    """A column that turns out not to hold plain numbers is read again, as text."""
    faults: list[InputError] = []

    def odd_row(row: pyarrow.csv.InvalidRow) -> str:
        faults.extend(filter(None, [dialect.ragged(row.text, row.actual_columns)]))
        return "error" if faults else "skip"

    reading = pyarrow.csv.ReadOptions(column_names=[str(i) for i in range(dialect.width)], block_size=1 << 22)
    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=odd_row
    )
    while True:
        converting = pyarrow.csv.ConvertOptions(
            column_types={str(i): kind for i, kind in types.items()},
            include_columns=[str(i) for i in types],
            null_values=list(MISSING),
            decimal_point=dialect.mark,
        )
        try:
            with pa.input_stream(_open(file), "gzip" if file.gzipped else None) as stream:
                stream.read(start)
                table = pyarrow.csv.read_csv(stream, reading, parsing, converting)
            return dict(zip(types, table.columns, strict=True))
        except pa.ArrowInvalid as error:
            failed = re.match(r"In CSV column #(\d+)", str(error))
            if not failed:
                raise (faults[0] if faults else InputError(f"cannot read {file.name}: {error}")) from None
            if types[int(failed[1])] == TEXT:
                raise not_text(file.name) from None
            types = types | {int(failed[1]): TEXT}


def _cell(column: pa.ChunkedArray, row: int) -> str:
    value = column[row].as_py()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")


def _to_arrow(cells: Any) -> pa.ChunkedArray:
    try:
        array = pa.array(cells, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # a mix of numbers and text
        array = pa.array([None if cell is None else str(cell) for cell in cells])
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def _values(column: pa.ChunkedArray, as_text: bool, declared: bool = False) -> Values:
    kind = column.type
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if numeric and not as_text:
        floats = column if kind == pa.float64() else column.cast(pa.float64(), safe=False)
        chunks: list[Floats] = [_numpy(chunk, np.float64, np.nan) for chunk in floats.chunks]
        return chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0), *chunks])

    encoded = (column if pa.types.is_dictionary(kind) else column.dictionary_encode()).combine_chunks()
    indices = encoded.indices if encoded.indices.type == pa.int32() else encoded.indices.cast(pa.int32())
    distinct = Labels.of(
        "" if value is None else str(value) for value in [*encoded.dictionary.to_pylist(), None]
    )
    codes = distinct.codes[_numpy(indices, np.int32, -1)]
    return Labels(codes, distinct.texts, declared, pa.types.is_floating(kind))


def _numpy(array: pa.Array, dtype: type[np.generic], missing: float) -> Any:
    if not len(array):
        return np.empty(0, dtype)
    validity, data = array.buffers()
    end = array.offset + len(array)
    values = np.frombuffer(data, dtype, end)[array.offset :]
    if not array.null_count:
        return values
    valid = np.unpackbits(np.frombuffer(validity, np.uint8), count=end, bitorder="little")[array.offset :]
    return np.where(valid, values, missing)
