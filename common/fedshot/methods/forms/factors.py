"""A worker's curvature AᵀA, sent as a triangular factor R with RᵀR = AᵀA.

A worker with n rows needs only n rows of R, and rounding R disturbs a weak direction of the curvature in
proportion to its strength. Rounding the curvature's own entries would drown that direction.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.protocol.noise import Noise
from fedshot.protocol.tally import LOW_BITS, LOW_MASK, Tally, fixed_point
from fedshot.uplinks import Quantiser

ENTRY_BITS = 30  # in a tally, so that the products of a billion workers fit it
OTHER_BITS = 24  # after the point, for the sums that travel beside the products
HALF = LOW_BITS // 2
PRODUCTS_AT_ONCE = 1 << 17  # so that they stay in cache
SIGN_STREAM, DITHER_STREAM = 10, 11


def factor_entries(rank: int, columns: int) -> int:
    return rank * columns - rank * (rank - 1) // 2


@cache
def _triangle(rank: int, columns: int) -> tuple[Ints, ...]:
    """The row and the column of each entry. Every wave asks again, and numpy is slow to answer."""
    return np.triu_indices(rank, m=columns)


def triangular_factor(a: Floats, rank: int, public: Noise, exact: bool) -> Floats:
    """(k, n, c) to (k, rank, c), zero below the diagonal.

    Unless the first `rank` rows are known to be `exact`, more rows than that are folded together with random
    signs, which keeps RᵀR unbiased.
    """
    k, n, columns = a.shape
    if n > rank and not exact:
        signs = np.where(public.stream(SIGN_STREAM).dither(n) < 0.5, 1.0, -1.0)
        padded = np.zeros((k, -(-n // rank) * rank, columns))
        padded[:, :n] = a * signs[..., None]
        a = padded.reshape(k, -1, rank, columns).sum(axis=1)
    if a.shape[1] > 1:
        a = np.asarray(np.linalg.qr(a, mode="r"))[:, :rank]
    return a if a.shape[1] == rank else np.pad(a, ((0, 0), (0, rank - a.shape[1]), (0, 0)))


class FactorChannel:
    """Carries (k, rank, columns) factors, and tallies their products exactly."""

    def __init__(self, quantiser: Quantiser, rank: int, columns: int) -> None:
        if not 1 <= rank <= columns or quantiser.entries != factor_entries(rank, columns):
            raise ValueError("the factor's quantiser does not match its rank")
        self.fraction_bits = ENTRY_BITS - math.ceil(math.log2(max(quantiser.reaches) * max(quantiser.scales)))
        self.quantiser, self.rank, self.columns = quantiser, rank, columns
        self._rows, self._columns = _triangle(rank, columns)

    def encode(self, factors: Floats, public: Noise) -> Ints:
        values = factors[:, 0] if self.rank == 1 else factors[:, self._rows, self._columns]
        return self.quantiser.encode(values, public.stream(DITHER_STREAM))

    def decode(self, codes: Ints, public: Noise) -> tuple[Floats, Floats, Floats]:
        """The factors, whether each was clipped, and each one's squared reach."""
        received = self.quantiser.decode(codes, public.stream(DITHER_STREAM))
        factors = received.values[:, None]
        if self.rank > 1:
            factors = np.zeros((len(codes), self.rank, self.columns))
            factors[:, self._rows, self._columns] = received.values
        return factors, received.clipped, self.quantiser.reach(codes) ** 2

    @property
    def rounding(self) -> Floats:
        """(columns,) what rounding adds to the diagonal of RᵀR on average, for a reach of 1."""
        return np.asarray(np.bincount(self._columns, self.quantiser.variances, self.columns), float)

    def floor(self, reach: float, workers: float) -> Floats:
        """(columns,) a summed curvature that rounding alone could leave, given the summed squared reach."""
        scatter = self.rounding * reach * (5 / workers**0.5 + 3 * self.columns / workers)
        return np.asarray(scatter + workers * self.rank / 4.0**self.fraction_bits)

    def tally(self, groups: Ints, factors: Floats, others: Floats) -> Tally:
        """Each group's sums of `others`, then of the upper triangle of RᵀR.

        Entries are split into 16-bit halves, whose products floating point adds without rounding.
        """
        front = Tally.of_wide(len(groups), groups, others * 2.0**OTHER_BITS)
        order = np.argsort(groups.astype(np.uint16), kind="stable")
        whole = fixed_point(factors.take(order, axis=0), self.fraction_bits).reshape(-1, self.columns)
        halves = np.empty((len(whole), 2, self.columns))
        halves[:, 0], halves[:, 1] = whole >> HALF, whole & ((1 << HALF) - 1)
        flat = halves.reshape(len(whole), -1)
        ends = (np.cumsum(np.bincount(groups)[front.keys]) * self.rank).tolist()
        spans = [flat[begin:end] for begin, end in pairwise([0, *ends])]
        step, start = max(1, PRODUCTS_AT_ONCE // flat.shape[1] ** 2), others.shape[1]
        high, low = np.empty((2, len(spans), start + factor_entries(self.columns, self.columns)), np.int64)
        high[:, :start], low[:, :start] = front.high, front.low
        for first in range(0, len(spans), step):
            part = slice(first, first + step)
            high[part, start:], low[part, start:] = self._products(spans[part])
        return Tally(len(groups), front.keys, high, low)

    def _products(self, spans: Sequence[Floats]) -> tuple[Ints, Ints]:
        """The limbs of each group's upper triangle, from its rows of high halves beside low halves."""
        c, (i, j) = self.columns, _triangle(self.columns, self.columns)
        products = np.empty((len(spans), 2 * c, 2 * c))
        for product, rows in zip(products, spans, strict=True):
            np.dot(rows.T, rows, out=product)

        def entries(rows: Ints, columns: Ints) -> Ints:
            return products.reshape(len(spans), -1).take(2 * c * rows + columns, axis=1).astype(np.int64)

        mixed = entries(i, c + j) + entries(j, c + i)
        low = entries(c + i, c + j) + ((mixed & ((1 << HALF) - 1)) << HALF)
        return entries(i, j) + (mixed >> HALF) + (low >> LOW_BITS), low & LOW_MASK

    def read(self, tally: Tally) -> tuple[Floats, Floats]:
        """Each group's sums of `others`, and its (groups, columns, columns) sum of RᵀR."""
        others, triangles = np.split(tally.sums, [-factor_entries(self.columns, self.columns)], axis=1)
        return others / 2.0**OTHER_BITS, symmetric(triangles / 4.0**self.fraction_bits, self.columns)


def symmetric(triangles: Floats, size: int) -> Floats:
    """(groups, entries) upper triangles to (groups, size, size) matrices."""
    index = np.zeros((size, size), np.int64)
    index[_triangle(size, size)] = np.arange(triangles.shape[1])
    return triangles.take(np.maximum(index, index.T), axis=1)
