"""[worker] 64 bits for each worker, by which it notices that its rows have changed. They are never sent."""

from collections.abc import Sequence

import numpy as np

from fedshot.arrays import ROWS_IN_CACHE, Ints, Words
from fedshot.protocol.noise import mix


def worker_digests(columns: Sequence[np.ndarray], starts: Ints) -> Words:
    """`starts` has each worker's first row. The order of a worker's rows does not matter."""
    digests = np.zeros(len(columns[0]), np.uint64)
    for first in range(0, len(digests), ROWS_IN_CACHE):  # so that the rows stay in cache for every column
        own = digests[first : first + ROWS_IN_CACHE]
        for column in columns:
            bits = np.asarray(column[first : first + ROWS_IN_CACHE], np.float64).view(np.uint64)
            own += bits + np.uint64(1)
            mix(own)
    return np.add.reduceat(digests, starts)
