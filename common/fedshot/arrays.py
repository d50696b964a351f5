"""Array types and helpers. Shapes in comments use k workers, n rows each and d coefficients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]  # always float64; numpy's own annotations often lose the width
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]
Bools = NDArray[np.bool_]
Payloads = NDArray[np.uint8]  # (k, bytes): one packed signal a row
Ids = NDArray[np.bytes_]  # worker ids in UTF-8

FEW_COLUMNS = 6  # up to here, a loop over columns beats numpy's product of many tiny matrices
ROWS_IN_CACHE = 2048  # of a design matrix; a large site is taken in pieces of this size


def dot(vectors: Floats, others: Floats) -> Floats:
    """Along the last axis, which is short. Each result is the same, to the last bit, in any batch."""
    total = vectors[..., 0] * others[..., 0]
    for column in range(1, vectors.shape[-1]):
        total += vectors[..., column] * others[..., column]
    return total


def spans(first: int, stop: int, size: int) -> list[tuple[int, int]]:
    """(first, stop) of each piece of a range. A piece has at least one member, and at most `size`."""
    size = max(size, 1)
    return [(start, min(start + size, stop)) for start in range(first, stop, size)]
