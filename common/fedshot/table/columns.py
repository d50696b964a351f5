"""A table's columns, as numpy arrays."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.errors import InputError, unknown
from fedshot.table.cells import MISSING, clean, loosely


@dataclass(frozen=True)
class Labels:
    """A column of text: each row is an index into the distinct texts, or -1 where it is missing."""

    codes: Ints
    texts: list[str]
    declared: bool = False  # the table itself says that these are categories, in this order
    from_floats: bool = False

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Labels":
        distinct: dict[str, int] = {}
        codes = [
            -1 if text in MISSING else distinct.setdefault(text, len(distinct)) for text in map(clean, cells)
        ]
        return cls(np.array(codes, np.int64), list(distinct))

    def __getitem__(self, rows: Bools | Ints) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def __len__(self) -> int:
        return len(self.codes)

    def counts(self) -> Ints:
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def as_numbers(self, meanings: Sequence[float | None]) -> Floats:
        """Each row's number, given that of each text."""
        return np.array([*meanings, np.nan], np.float64)[self.codes]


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
