"""Arrow's columns to numpy's. Arrow's own conversions import pandas, so these read the buffers."""

from typing import Any

import numpy as np
import pyarrow as pa

from fedshot.arrays import Floats
from fedshot.table.columns import Kind, Labels
from fedshot.table.narrow_floats import as_decimals

NARROW_FLOATS: dict[pa.DataType, type[np.floating[Any]]] = {
    pa.float16(): np.float16,
    pa.float32(): np.float32,
}


def is_numeric(arrow_type: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(arrow_type) for check in checks)


def to_floats(column: pa.ChunkedArray) -> Floats:
    if narrow := NARROW_FLOATS.get(column.type):
        return as_decimals(_joined(column, narrow))
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string())  # Arrow's direct cast makes 0.7000000000000001 of 0.70
    if column.type != pa.float64():
        column = column.cast(pa.float64(), safe=False)
    floats: Floats = _joined(column, np.float64)
    return floats


def to_labels(column: pa.ChunkedArray, kind: Kind) -> Labels:
    if column.type == pa.float16():  # which Arrow cannot encode
        return Labels.of_floats(to_floats(column), kind)
    encoded = (column if pa.types.is_dictionary(column.type) else column.dictionary_encode()).combine_chunks()
    indices = encoded.indices if encoded.indices.type == pa.int32() else encoded.indices.cast(pa.int32())
    if pa.types.is_floating(encoded.dictionary.type):
        numbers = to_floats(pa.chunked_array([encoded.dictionary]))
        texts = ["" if number != number else str(number) for number in numbers.tolist()]
    else:
        texts = ["" if value is None else str(value) for value in encoded.dictionary.to_pylist()]
    distinct = Labels.of([*texts, ""])
    return Labels(distinct.codes[_numpy(indices, np.int32, -1)], distinct.texts, kind)


def _joined(column: pa.ChunkedArray, dtype: type[np.floating[Any]]) -> Any:
    chunks = [_numpy(chunk, dtype, np.nan) for chunk in column.chunks]
    return chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0, dtype), *chunks])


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
