"""A table's columns as numpy arrays, and how Arrow's become them.

Arrow's own conversions import pandas, and its casts import pyarrow.compute. A worker that reads a CSV file
needs neither, so arrays are read from their buffers.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fedshot.arrays import Bools, Floats, Ints
from fedshot.cells import MISSING, clean, loosely
from fedshot.errors import InputError, unknown


@dataclass(frozen=True)
class Labels:
    """A column of text: each row is an index into the distinct texts, or -1 where it is missing."""

    codes: Ints
    texts: list[str]
    declared: bool = False  # the table itself says that these are categories, in this order
    from_floats: bool = False

    def __getitem__(self, rows: Bools | Ints) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def __len__(self) -> int:
        return len(self.codes)

    def counts(self) -> Ints:
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]


Values = Floats | Labels  # a missing number is NaN


def is_missing(values: Values) -> Bools:
    return values.codes < 0 if isinstance(values, Labels) else np.isnan(values)


def find_columns(source: str, header: Sequence[str], wanted: Collection[str]) -> dict[str, int]:
    """Where each wanted column is. An exact name wins; otherwise letter case and spacing are ignored."""
    loose = [loosely(name) for name in header]
    positions = {}
    for name in wanted:
        key = loosely(name)
        found = [i for i, other in enumerate(header) if other == name]
        found = found or [i for i, other in enumerate(loose) if other == key and header[i] not in wanted]
        if not found:
            raise InputError(f"{source}: {unknown('column', name, filter(None, header))}")
        if len(found) > 1:
            raise InputError(f"{source}: {len(found)} columns are called {name!r}; rename all but one")
        positions[name] = found[0]
    return positions


def from_arrow(column: pa.ChunkedArray, as_text: bool, declared: bool = False) -> Values:
    kind = column.type
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if numeric and not as_text:
        floats = column if kind == pa.float64() else column.cast(pa.float64(), safe=False)
        return np.concatenate([np.empty(0), *(_numpy(chunk, np.float64, np.nan) for chunk in floats.chunks)])

    if not pa.types.is_dictionary(kind):
        column = column.dictionary_encode()
    encoded = column.combine_chunks()
    indices = encoded.indices if encoded.indices.type == pa.int32() else encoded.indices.cast(pa.int32())
    texts = ["" if value is None else clean(str(value)) for value in encoded.dictionary.to_pylist()]
    distinct: dict[str, int] = {}
    codes = [-1 if text in MISSING else distinct.setdefault(text, len(distinct)) for text in texts]
    recoded = np.array([*codes, -1], np.int64)[_numpy(indices, np.int32, -1)]
    return Labels(recoded, list(distinct), declared, pa.types.is_floating(kind))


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
