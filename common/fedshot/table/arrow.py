"""Tables with types: Parquet files and data frames. A column is what its type says, and has its own nulls."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from fedshot.errors import InputError
from fedshot.table.arrow_columns import is_numeric, to_floats, to_labels
from fedshot.table.columns import Kind, Labels, Values, find_columns
from fedshot.table.file import File


def open_file(file: File) -> pa.NativeFile:
    return pa.OSFile(os.fsencode(file.name)) if file.content is None else pa.BufferReader(file.content)


def read_parquet(file: File, wanted: list[str], as_text: Collection[str]) -> dict[str, Values]:
    from pyarrow.parquet import ParquetFile

    try:
        with open_file(file) as stream:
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
    categoricals = _pandas_categoricals(frame)
    for column, position in find_columns(name, [str(title) for title in header], wanted).items():
        title = header[position]
        try:
            columns[column] = _read_column(frame[title], column in as_text, title in categoricals)
        except OverflowError:
            raise InputError(f"{name}: column {column!r} has a date outside the years 1 to 9999") from None
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(f"{name}: column {column!r} holds neither numbers nor text: {error}") from None
    if len({len(values) for values in columns.values()}) > 1:
        raise InputError(f"{name} has columns of different lengths")
    return columns


def _pandas_categoricals(frame: Any) -> set[str]:
    """pandas notes them beside the table, since Parquet stores a Categorical of numbers as plain numbers."""
    noted = frame.schema.pandas_metadata if isinstance(frame, pa.Table | pa.RecordBatch) else None
    columns = (noted or {}).get("columns", [])
    return {column.get("field_name") for column in columns if column.get("pandas_type") == "categorical"}


def _read_column(cells: Any, as_text: bool, was_categorical: bool) -> Values:
    if str(getattr(cells, "dtype", "")) == "category":  # pandas, in a Series or not
        return _read_categorical(getattr(cells, "array", cells))
    if hasattr(cells, "__arrow_c_stream__") and not hasattr(cells, "iloc"):
        column = pa.chunked_array(cells)
    else:
        try:
            column = _chunked(pa.array(cells, from_pandas=True))
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            return _read_mixed(cells)

    if pa.types.is_dictionary(column.type):
        if was_categorical or column.type.ordered:
            return to_labels(column, Kind.CATEGORIES)
        if not is_numeric(column.type.value_type):
            return to_labels(column, Kind.TEXT)
    elif not is_numeric(column.type):
        return to_labels(column, Kind.TEXT)
    elif not was_categorical:
        kind = Kind.FLOATS if pa.types.is_floating(column.type) else Kind.UNTYPED
        return to_labels(column, kind) if as_text else to_floats(column)
    return to_labels(column, Kind.CATEGORIES).sorted_by_value()  # numbers, whose order was not kept


def _read_categorical(categorical: Any) -> Labels:
    if categorical.categories.dtype.kind != "f":
        categorical = categorical.rename_categories(
            str
        )  # they may be intervals, which Arrow would take apart
    return to_labels(_chunked(pa.array(categorical)), Kind.CATEGORIES)


def _read_mixed(cells: Any) -> Labels:
    """Numbers and text in one column have no type to trust, and are read as a CSV file's cells are."""
    from pandas import isna

    return Labels.of("" if isna(cell) is True else str(cell) for cell in cells)


def _chunked(array: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
