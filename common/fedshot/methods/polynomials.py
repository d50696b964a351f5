"""Polynomials in d variables, as one coefficient for each monomial. Every method that has one uses these."""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations_with_replacement
from math import comb

import numpy as np

from fedshot.arrays import ROWS_IN_CACHE, Floats, Ints, spans
from fedshot.models.newton import Derivatives, Function


def monomial_count(d: int, degree: int) -> int:
    return comb(d + degree, d)


@cache
def monomials_of(d: int, degree: int) -> "Monomials":
    return Monomials(d, degree)


class Monomials:
    """Every monomial up to a degree of 2 or more, lowest degree first: 1, x, y, x², xy, y² and so on."""

    def __init__(self, d: int, degree: int) -> None:
        self.d, self.degree, self.count = d, degree, monomial_count(d, degree)
        # For each degree k, the (monomials, k) variables that each one multiplies together, in rising order.
        self._factors = [
            np.array(list(combinations_with_replacement(range(d), k)), np.int64) for k in range(degree + 1)
        ]

    def values(self, points: Floats) -> Floats:
        """(count, ...) each monomial at (..., d) points."""
        return self._values(points, self.degree)

    def gradients(self, points: Floats) -> Floats:
        """(k, d, count) the gradient of each monomial at (k, d) points."""
        raised, powers = self._times_variable
        gradients = np.zeros((self.d, self.count, len(points)))
        gradients[np.arange(self.d), raised] = (
            powers[..., None] * self._values(points, self.degree - 1)[:, None]
        )
        return gradients.transpose(2, 0, 1)

    def derivatives(self, polynomials: Floats, point: Floats) -> Derivatives:
        """Of (k, count) polynomials, all at one (d,) point. Those of a lower degree may be shorter."""
        raised, powers = self._times_variable
        degree = max(self._degree_of(polynomials), 2)
        lower, twice_lower = monomial_count(self.d, degree - 1), monomial_count(self.d, degree - 2)
        values, polynomials = (
            self._values(point, degree),
            _padded(polynomials, monomial_count(self.d, degree)),
        )
        # Each derivative is a polynomial too: (k, monomials, d) coefficients, and then (k, monomials, d, d).
        first = polynomials[:, raised[:lower]] * powers[:lower]
        second = first[:, raised[:twice_lower]] * powers[:twice_lower, :, None]
        return Derivatives(
            value=polynomials @ values,
            gradient=values[:lower] @ first,
            curvature=np.einsum("kmij,m->kij", second, values[:twice_lower]),
        )

    def along(self, polynomials: Floats, direction: Floats) -> Floats:
        """Their derivatives in a (d,) direction, as polynomials of one degree less."""
        raised, powers = self._times_variable
        lower = monomial_count(self.d, self._degree_of(polynomials) - 1)
        return np.asarray((polynomials[:, raised[:lower]] * powers[:lower]) @ direction)

    def moments(self, rows: Floats, weights: Floats) -> Floats:
        """(sets, count) each monomial summed over (n, d) rows. Those of degree k take weights[set, k], (n,).

        Times `multiplicities`, these are the coefficients in x of Σ_rows Σ_k weights[k]·(row·x)^k. A monomial
        is the product of two of half its degree, so a whole degree takes one matrix product.
        """
        halves, degrees = self._factors[: (self.degree + 3) // 2], range(self.degree + 1)
        totals = [np.zeros((len(weights), len(halves[k // 2]), len(halves[k - k // 2]))) for k in degrees]
        for first, stop in spans(0, len(rows), ROWS_IN_CACHE):
            columns = np.ascontiguousarray(rows[first:stop].T)
            values = [columns if half.shape[1] == 1 else columns[half].prod(axis=1) for half in halves]
            for k, by_set in enumerate(totals):
                for total, own in zip(by_set, weights[:, k, first:stop], strict=True):
                    total += (values[k // 2] * own) @ values[k - k // 2].T
        return np.hstack([total[:, *places] for total, places in zip(totals, self._halves, strict=True)])

    @cached_property
    def multiplicities(self) -> Floats:
        """(count,) how often each monomial appears when (row·x)^k is multiplied out: k!/Π powerᵢ!."""
        by_degree = []
        for k, factors in enumerate(self._factors):
            counts = np.ones(len(factors))
            for place in range(k):
                counts *= (place + 1) / (factors[:, : place + 1] == factors[:, [place]]).sum(axis=1)
            by_degree.append(counts)
        return np.concatenate(by_degree)

    def _degree_of(self, polynomials: Floats) -> int:
        return next(
            k for k in range(-1, self.degree + 1) if monomial_count(self.d, k) == polynomials.shape[1]
        )

    def _values(self, points: Floats, degree: int) -> Floats:
        variables, by_degree = points.T, [np.ones((1, *points.shape[:-1]))]
        for lower, last in self._last_factors[:degree]:
            by_degree.append(by_degree[-1][lower] * variables[last])
        return np.concatenate(by_degree)

    @cached_property
    def _last_factors(self) -> list[tuple[Ints, Ints]]:
        """From degree 1 on, each monomial as one of the degree below and a last variable."""
        return [(self._places(factors[:, :-1]), factors[:, -1]) for factors in self._factors[1:]]

    @cached_property
    def _halves(self) -> list[tuple[Ints, Ints]]:
        """By degree, the two monomials whose product each one is."""
        return [
            (self._places(f[:, : k // 2]), self._places(f[:, k // 2 :])) for k, f in enumerate(self._factors)
        ]

    @cached_property
    def _times_variable(self) -> tuple[Ints, Ints]:
        """For each monomial m below the top degree and each variable x: where m·x is, and x's power in it.

        The derivative of m·x along x is that power times m.
        """
        raised, powers = [], []
        for k, factors in enumerate(self._factors[:-1]):
            variables = np.tile(np.arange(self.d), len(factors))[:, None]
            products = np.sort(np.hstack([np.repeat(factors, self.d, axis=0), variables]))
            raised.append(monomial_count(self.d, k) + self._places(products))
            powers.append((products == variables).sum(axis=1))
        return np.concatenate(raised).reshape(-1, self.d), np.concatenate(powers).reshape(-1, self.d)

    def _places(self, factors: Ints) -> Ints:
        """Each monomial's place among those of its degree. Read as digits in base d, they are in order."""
        digits = self.d ** np.arange(factors.shape[1])[::-1]
        return np.searchsorted(self._factors[factors.shape[1]] @ digits, factors @ digits)


def _padded(polynomials: Floats, count: int) -> Floats:
    if polynomials.shape[1] == count:
        return polynomials
    return np.hstack([polynomials, np.zeros((len(polynomials), count - polynomials.shape[1]))])


@dataclass(frozen=True)
class Polynomial(Function):
    monomials: Monomials
    coefficients: Floats  # (count,)

    @property
    def quadratic(self) -> bool:
        return self.monomials.degree == 2

    def derivatives(self, points: Floats) -> Derivatives:
        return self.monomials.derivatives(self.coefficients[None], points[0])
