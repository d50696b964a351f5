"""The upper triangle of a square matrix as a vector, row by row. With a rank, only that many rows."""

from functools import cache

import numpy as np

from fedshot.arrays import Floats, Ints


def triangle_entries(columns: int, rank: int | None = None) -> int:
    rank = rank or columns
    return rank * columns - rank * (rank - 1) // 2


@cache
def triangle_indices(columns: int, rank: int | None = None) -> tuple[Ints, ...]:
    """The row and the column of each entry. Every wave asks again, and numpy is slow to answer."""
    return np.triu_indices(rank or columns, m=columns)


def symmetric(triangles: Floats, columns: int) -> Floats:
    """(count, entries) whole triangles to (count, columns, columns) symmetric matrices."""
    return triangles.take(_entry_at(columns), axis=1)


@cache
def _entry_at(columns: int) -> Ints:
    index = np.zeros((columns, columns), np.int64)
    index[triangle_indices(columns)] = np.arange(triangle_entries(columns))
    return np.maximum(index, index.T)
