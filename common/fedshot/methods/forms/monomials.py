"""Polynomials in d variables, as one coefficient for each monomial."""

from functools import cache, cached_property
from itertools import combinations_with_replacement, permutations
from math import comb

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.inference.uncertainty import invert
from fedshot.models.objective import ROWS_AT_ONCE, Quadratic

NEWTON_STEPS = 200


def monomial_count(d: int, degree: int) -> int:
    return comb(d + degree, degree)


@cache
def monomials_of(d: int, degree: int) -> "Monomials":
    return Monomials(d, degree)


class Monomials:
    """Every monomial up to a degree, lowest degree first, and in lexical order within one."""

    def __init__(self, d: int, degree: int) -> None:
        self.d, self.degree = d, degree
        self.count = monomial_count(d, degree)
        self._by_degree = [
            np.array(list(combinations_with_replacement(range(d), k)), np.int64).reshape(
                comb(d + k - 1, k), k
            )
            for k in range(degree + 1)
        ]
        # Each monomial as `degree` factors, where the index d stands for the factor 1.
        self._factors = np.vstack(
            [
                np.pad(part, ((0, 0), (0, degree - part.shape[1])), constant_values=d)
                for part in self._by_degree
            ]
        )

    @cached_property
    def multiplicities(self) -> Floats:
        """How often each monomial appears when (u·x)^k is multiplied out."""
        counts = np.ones(self.count)
        for position in range(self.degree):
            factor = self._factors[:, position, None]
            repeats = (self._factors[:, : position + 1] == factor).sum(axis=1)
            counts *= np.where(factor[:, 0] < self.d, (position + 1) / repeats, 1)
        return counts

    def moments(self, u: Floats, weights: Floats) -> Floats:
        """The sum over (n, d) rows of each monomial, with weights[k] on the rows for those of degree k.

        Times `multiplicities`, these are the coefficients in x of Σ_k Σ_rows weights[k]·(u·x)^k.
        """
        halves = self._by_degree[: (self.degree + 3) // 2]
        totals = [np.zeros((len(halves[k // 2]), len(halves[k - k // 2]))) for k in range(self.degree + 1)]
        for first in range(0, len(u), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            columns = u[rows].T
            powers = [columns if half.shape[1] == 1 else columns[half].prod(axis=1) for half in halves]
            for k, total in enumerate(totals):
                total += (powers[k // 2] * weights[k, rows]) @ powers[k - k // 2].T
        return np.concatenate([total[at] for total, at in zip(totals, self._halves, strict=True)])

    @cached_property
    def _halves(self) -> list[tuple[Ints, Ints]]:
        """By degree, the places of the two monomials whose product each one is."""
        return [
            (self._rank(part[:, : k // 2]), self._rank(part[:, k // 2 :]))
            for k, part in enumerate(self._by_degree)
        ]

    def values(self, point: Floats) -> Floats:
        return np.asarray(np.append(point, 1)[self._factors].prod(axis=1))

    def gradients(self, point: Floats) -> Floats:
        """(count, d) the gradient of each monomial."""
        gradients = np.zeros((self.count, self.d + 1))
        factors = np.append(point, 1)[self._factors]
        for position in range(self.degree):
            gradients[np.arange(self.count), self._factors[:, position]] += np.delete(
                factors, position, 1
            ).prod(1)
        return gradients[:, :-1]

    def curvatures(self, polynomials: Floats, point: Floats) -> Floats:
        """(polynomials, count) coefficients to (polynomials, d, d) second derivatives."""
        size, factors = self.d + 1, np.append(point, 1)[self._factors]
        pairs = list(permutations(range(self.degree), 2))
        cells = np.concatenate([self._factors[:, a] * size + self._factors[:, b] for a, b in pairs])
        others = np.stack([np.delete(factors, pair, axis=1).prod(axis=1) for pair in pairs])
        flat = np.stack([np.bincount(cells, (others * own).ravel(), size**2) for own in polynomials])
        return np.asarray(flat, float).reshape(-1, size, size)[:, :-1, :-1]

    def minimise(
        self, polynomial: Floats, penalty: Quadratic, start: Floats, limit: float = np.inf
    ) -> tuple[Floats, bool]:
        """Where descent from `start` ends, with entries within ±limit, and whether that is a minimum."""

        def height(point: Floats) -> float:
            return float(polynomial @ self.values(point) + penalty.value(point))

        point = start
        for _ in range(NEWTON_STEPS):
            gradient = polynomial @ self.gradients(point) + penalty.gradient(point)
            strengths, directions = np.linalg.eigh(
                self.curvatures(polynomial[None], point)[0] + penalty.curvature
            )
            step = invert((directions * np.abs(strengths)) @ directions.T) @ gradient
            if self.degree == 2 or gradient @ step < 1e-13 * np.abs(strengths).max():
                return np.clip(point - step, -limit, limit), bool(strengths[0] > -1e-9 * strengths[-1])
            trials = (np.clip(point - step / 2**halvings, -limit, limit) for halvings in range(30))
            before = height(point)
            lower = next((trial for trial in trials if height(trial) < before), None)
            if lower is None or np.abs(lower).max() > 1e6:
                return point, lower is None
            point = lower
        return point, False

    def _rank(self, monomials: Ints) -> Ints:
        """The place of each monomial among those of its degree."""
        digits = self.d ** np.arange(monomials.shape[1])[::-1]
        return np.searchsorted(self._by_degree[monomials.shape[1]] @ digits, monomials @ digits)
