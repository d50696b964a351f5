"""The rows of one or many workers: a design matrix, and the model's other columns by role."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats, Ints

BATCH_ROWS = 1 << 15  # unless one worker has more; a method may need hundreds of numbers for each row


class Abstention(IntEnum):
    """Why a worker cannot answer. One that can has 0."""

    OUTSIDE = 1  # it holds a value outside the study's ranges or levels
    NO_ROWS = 2  # all of its rows have a missing value


@dataclass(frozen=True)
class Batch:
    """Workers with the same number of rows."""

    x: Floats  # (k, n, d)
    columns: dict[str, Floats]  # (k, n) each, by role: "response", and perhaps "offset"
    dropped: Ints | None = None  # (k,) rows that each left out for missing values; None is zero
    abstentions: Ints | None = None  # (k,) each one's `Abstention`; None is zero

    def rows(self) -> "Rows":
        workers, rows, d = self.x.shape
        columns = {role: values.ravel() for role, values in self.columns.items()}
        return Rows(self.x.reshape(-1, d), columns, np.full(workers, rows))


@dataclass(frozen=True)
class Rows:
    """Workers with any numbers of rows. Each worker's rows are adjacent, in worker order."""

    x: Floats  # (rows, d)
    columns: dict[str, Floats]  # (rows,) each, by role
    counts: Ints  # (k,) rows of each worker, at least 1
    dropped: Ints | None = None  # these two are as in a `Batch`
    abstentions: Ints | None = None

    @cached_property
    def starts(self) -> Ints:
        """(k,) each worker's first row."""
        return np.cumsum(self.counts) - self.counts

    def pooled(self) -> Batch:
        """All rows, as if one worker held them."""
        return Batch(self.x[None], self._columns(np.s_[None, :]))

    def span(self, first: int, stop: int) -> "Rows":
        """The workers from `first` up to `stop`, without a copy."""
        counts = self.counts[first:stop]
        return self._rows(slice(self.starts[first], self.starts[first] + counts.sum()), slice(first, stop))

    def select(self, workers: Ints) -> "Rows":
        counts = self.counts[workers]
        shifts = self.starts[workers] - (np.cumsum(counts) - counts)
        return self._rows(np.repeat(shifts, counts) + np.arange(counts.sum()), workers)

    def batches(self, workers: Ints, most_workers: int) -> Iterator[tuple[Ints, Batch]]:
        """Each of these workers once, as (places in `workers`, batch).

        Dense batches give each worker the same arithmetic as it would have alone, to the last bit.
        """
        counts = self.counts[workers]
        order = np.argsort(counts, kind="stable")
        for alike in filter(len, np.split(order, np.flatnonzero(np.diff(counts[order])) + 1)):
            n = int(counts[alike[0]])
            size = batch_size(n, most_workers)
            for first in range(0, len(alike), size):
                places = alike[first : first + size]
                own = workers[places]
                starts, facts = self.starts[own], (_of(self.dropped, own), _of(self.abstentions, own))
                if len(places) == 1:  # no copy of a large site
                    span = np.s_[None, starts[0] : starts[0] + n]
                    yield places, Batch(self.x[span], self._columns(span), *facts)
                else:
                    index = starts[:, None] + np.arange(n)
                    yield places, Batch(self.x.take(index, axis=0), self._columns(index), *facts)

    def _rows(self, index: Ints | slice, workers: Ints | slice) -> "Rows":
        dropped, abstentions = _of(self.dropped, workers), _of(self.abstentions, workers)
        return Rows(self.x[index], self._columns(index), self.counts[workers], dropped, abstentions)

    def _columns(self, index: Ints | slice | tuple[None, slice]) -> dict[str, Floats]:
        return {role: values[index] for role, values in self.columns.items()}


def _of(values: Ints | None, workers: Ints | slice) -> Ints | None:
    return None if values is None else values[workers]


def batch_size(rows_each: int, most_workers: int) -> int:
    return max(1, min(most_workers, BATCH_ROWS // rows_each))
