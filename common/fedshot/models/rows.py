"""The rows of one or many workers, in the table's units."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats, Ints

BATCH_ROWS = 1 << 15  # unless one worker has more; a method may need hundreds of numbers for each row


@dataclass(frozen=True)
class Batch:
    """Workers with the same number of rows."""

    x: Floats  # (k, n, d) design matrix
    y: Floats  # (k, n)
    offset: Floats | None = None  # (k, n)


@dataclass(frozen=True)
class Rows:
    """Workers with any numbers of rows. Each worker's rows are adjacent, in worker order."""

    x: Floats  # (rows, d)
    y: Floats  # (rows,)
    counts: Ints  # (k,) rows of each worker, at least 1
    offset: Floats | None = None

    def pooled(self) -> Batch:
        """All rows, as if one worker held them."""
        return Batch(self.x[None], self.y[None], None if self.offset is None else self.offset[None])

    def select(self, workers: Ints) -> "Rows":
        counts = self.counts[workers]
        shift = self._starts[workers] - (np.cumsum(counts) - counts)
        index = np.repeat(shift, counts) + np.arange(counts.sum())
        return Rows(self.x[index], self.y[index], counts, None if self.offset is None else self.offset[index])

    def batches(self, most_workers: int) -> Iterator[tuple[Ints, Batch]]:
        """Every worker once, as (positions, batch).

        Dense batches give each worker the same arithmetic as it would have alone, to the last bit.
        """
        if len(self.counts) == 1:
            yield np.zeros(1, np.int64), self.pooled()  # no copy of a large site
            return
        starts = self._starts
        order = np.argsort(self.counts, kind="stable")
        for alike in filter(len, np.split(order, np.flatnonzero(np.diff(self.counts[order])) + 1)):
            n = int(self.counts[alike[0]])
            size = max(1, min(most_workers, BATCH_ROWS // n))
            for first in range(0, len(alike), size):
                workers = alike[first : first + size]
                index = starts[workers, None] + np.arange(n)
                offset = None if self.offset is None else self.offset[index]
                yield workers, Batch(self.x.take(index, axis=0), self.y[index], offset)

    @cached_property
    def _starts(self) -> Ints:
        return np.cumsum(self.counts) - self.counts
