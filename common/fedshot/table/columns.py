"""A table's columns, as numpy arrays."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import compress

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.errors import InputError, unknown
from fedshot.table.cells import MISSING, clean, loosely


class Kind(Enum):
    """What the table itself says about a column of labels."""

    UNTYPED = auto()  # nothing, as in a CSV file: they may be numbers, and NA may mean that there is no value
    FLOATS = auto()
    TEXT = auto()  # so 01 is no number, and NA is a value like any other
    CATEGORIES = auto()  # in the order of the texts


@dataclass(frozen=True)
class Labels:
    """A column of text: each row is an index into the distinct texts, or -1 where it is empty or null."""

    codes: Ints
    texts: list[str]
    kind: Kind = Kind.UNTYPED

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Labels":
        distinct: dict[str, int] = {}
        codes = [distinct.setdefault(text, len(distinct)) if text else -1 for text in map(clean, cells)]
        return cls(np.array(codes, np.int64), list(distinct))

    @classmethod
    def of_floats(cls, numbers: Floats, kind: Kind = Kind.FLOATS) -> "Labels":
        distinct, codes = np.unique(numbers, return_inverse=True)
        texts = [str(number) for number in distinct[~np.isnan(distinct)].tolist()]
        return cls(np.where(np.isnan(numbers), -1, codes), texts, kind)

    def __getitem__(self, rows: Bools | Ints) -> "Labels":
        return replace(self, codes=self.codes[rows])

    def __len__(self) -> int:
        return len(self.codes)

    def counts(self) -> Ints:
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def present(self) -> list[str]:
        """The texts that some row has."""
        return list(compress(self.texts, self.counts().tolist()))

    def missing_words(self) -> list[str]:
        """The texts, such as NA, that may stand for no value. A column with a type has nulls for that."""
        return sorted(MISSING.intersection(self.texts)) if self.kind is Kind.UNTYPED else []

    def without(self, words: Collection[str]) -> "Labels":
        """The rows that have one of these become missing."""
        return self._with_texts([text for text in self.texts if text not in words]) if words else self

    def sorted_by_value(self) -> "Labels":
        return self._with_texts(sorted(self.texts, key=float))

    def _with_texts(self, texts: list[str]) -> "Labels":
        places = {text: place for place, text in enumerate(texts)}
        new_codes = np.array([*(places.get(text, -1) for text in self.texts), -1], np.int64)
        return replace(self, codes=new_codes[self.codes], texts=texts)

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
