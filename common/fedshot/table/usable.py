"""The rows of a table that a model can use: those with no missing value in its columns."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from fedshot import limits
from fedshot.arrays import Floats, Ids, Ints
from fedshot.errors import InputError, unknown
from fedshot.models import Model
from fedshot.table import Table, notes
from fedshot.table.cells import MISSING, level_places
from fedshot.table.columns import Kind, Labels, Values, is_missing
from fedshot.table.transforms import TRANSFORMS, variable_key


class UsableRows:
    def __init__(
        self,
        table: Table,
        numbers: Collection[str],
        categories: Mapping[str, Collection[str]],
        ids: Collection[str] = (),
    ) -> None:
        """`categories` gives each one's declared levels. Neither those nor ids are words for missing."""
        self.table = table
        self.assumptions: list[str] = []  # that a caller has made about these rows, for the note
        self._categories, self._ids = categories, ids
        self._numbers = {column: table.numbers(column) for column in numbers}
        self._labels = {column: table.labels(column) for column in [*categories, *ids]}
        self._missing_words = {
            column: [word for word in self._labels[column].missing_words() if word not in levels]
            for column, levels in categories.items()
        }
        for column, words in self._missing_words.items():
            self._labels[column] = self._labels[column].without(words)
        self.missing: dict[str, int] = {}  # by column
        dropped = np.zeros(len(table), bool)
        columns: dict[str, Values] = {**self._labels, **self._numbers}
        for column, values in columns.items():
            gaps = is_missing(values)
            if gaps.any():
                self.missing[column] = int(gaps.sum())
                dropped |= gaps
        self.index: Ints = np.flatnonzero(~dropped)  # in the table

    def __len__(self) -> int:
        return len(self.index)

    @property
    def dropped(self) -> int:
        return len(self.table) - len(self)

    @property
    def note(self) -> str:
        """The rows that were dropped, and what in the others may be a mistake."""
        return "; ".join([*self._notes(), *self.assumptions])

    def _notes(self) -> Iterator[str]:
        if self.dropped:
            yield f"dropped {self.dropped:,} of {len(self.table):,} rows for missing values: {self._gaps()}"
        for column, words in self._missing_words.items():
            yield from (notes.word_as_missing(column, word) for word in words)
        for column in self._labels:
            labels = self.labels(column)
            for word in labels.missing_words():
                yield notes.word_as_value(column, word, labels.counts()[labels.texts.index(word)])
            if column in self._ids:
                yield from notes.ids_alike(column, labels.present())
            if column in self._categories:
                yield from notes.dates(column, labels.present())
                if labels.kind is Kind.TEXT:
                    yield from notes.numbers_as_text(column, labels.present())
        for column, values in self._numbers.items():
            yield from notes.sentinels(column, values[self.index] if self.missing else values)

    def require_rows(self) -> None:
        if not len(self):
            cause = f": values are missing in {self._gaps()}" if self.missing else ""
            raise InputError(f"{self.table.name} has no usable rows{cause}")

    def _gaps(self) -> str:
        return ", ".join(f"{column} ({count:,})" for column, count in self.missing.items())

    def error(self, column: str, row: int | np.intp, problem: str) -> InputError:
        return self.table.error(column, int(self.index[row]), problem)

    def labels(self, column: str) -> Labels:
        return self._labels[column][self.index] if self.missing else self._labels[column]

    def numbers(self, column: str, transform: str = "identity") -> Floats:
        """All finite."""
        if transform not in TRANSFORMS:
            raise unknown("transform", transform, TRANSFORMS)
        raw = self._numbers[column][self.index] if self.missing else self._numbers[column]
        with np.errstate(all="ignore"):
            values = TRANSFORMS[transform](raw)
        if len(values) and not -limits.MAX_VALUE <= values.min() <= values.max() <= limits.MAX_VALUE:
            row = np.argmin(np.abs(values) <= limits.MAX_VALUE)
            problem = "is too large" if np.isfinite(values[row]) else "is not finite"
            raise self.error(column, row, f"{variable_key(f'{raw[row]:g}', transform)} {problem}")
        return values

    def response(self, column: str, transform: str, model: Model) -> Floats:
        """Labels that the model accepts. An outcome of -1 and 1 is one of 0 and 1."""
        y = self.numbers(column, transform)
        demand = model.bad_labels(y)
        if demand is None:
            return y
        if model.has_binary_labels and (np.abs(y) == 1).all():
            return (y + 1) / 2
        low, high = 0, len(y) - 1  # a model judges whole arrays, so halve the way to its first bad label
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if model.bad_labels(y[low : middle + 1]) else (middle + 1, high)
        raise self.error(column, low, f"the response is {y[low]:g}, and must be {demand}")

    def level_codes(self, column: str, levels: Sequence[str]) -> Ints:
        """Each row's place among the levels, which must hold them all."""
        codes = self.level_places(column, levels)
        if (codes < 0).any():
            raise self.unknown_level(column, levels, codes)
        return codes

    def level_places(self, column: str, levels: Sequence[str]) -> Ints:
        """The same, with -1 for a level that is not listed."""
        labels = self.labels(column)
        return np.array(level_places(levels, labels.texts), np.int64)[labels.codes]

    def unknown_level(self, column: str, levels: Sequence[str], places: Ints) -> InputError:
        labels, row = self.labels(column), places.argmin()
        text = labels.texts[labels.codes[row]]
        hint = "; if it stands for a missing value, make it a null" if text in MISSING else ""
        return self.error(column, row, f"{unknown('level', text[:60], levels)}{hint}")

    def dropped_by_worker(self, column: str, workers: Ints) -> Ints:
        """(workers,) given each usable row's worker. A row with no id is no one's."""
        labels, codes = self._labels[column], np.empty(workers.max() + 1, np.int64)
        codes[workers] = self.labels(column).codes
        return np.asarray(labels.counts()[codes] - np.bincount(workers))

    def workers(self, column: str) -> tuple[Ints, Ids]:
        """Each row's worker, numbered in order of first appearance, and the workers' ids."""
        labels = self.labels(column)
        first_rows = np.full(len(labels.texts), len(labels))
        np.minimum.at(first_rows, labels.codes, np.arange(len(labels)))
        order = np.argsort(first_rows)[: np.count_nonzero(first_rows < len(labels))]
        numbers = np.empty(len(labels.texts), np.int64)
        numbers[order] = np.arange(len(order))

        # pandas turns whole numbers into floats as soon as one is missing.
        suffix = ".0" if labels.kind is Kind.FLOATS else ""
        ids = [labels.texts[code].removesuffix(suffix).encode() for code in order.tolist()]
        for worker, text in enumerate(ids):
            if len(text) > limits.MAX_ID_BYTES or 0 in text:
                problem = f"a worker id has at most {limits.MAX_ID_BYTES} bytes, and no NUL among them"
                raise self.error(column, first_rows[order[worker]], problem)
        return numbers[labels.codes], np.array(ids, np.bytes_)
