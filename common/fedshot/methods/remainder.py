"""[aggregator] What the workers' polynomials leave out: an estimate of it, and a bound on what is then left.

A row was expanded at the linear predictor u, and the answer moves that by t. Its polynomial then misses its
slope by a remainder R(u, t). Under a canonical link the label cancels out of R, so the aggregator knows the
function R. It does not know the rows. But the polynomial "distance", Σ w·t⁴ with w a row's curvature at u,
holds their moments: each derivative along the intercept takes one factor t away, and each derivative along
the answer φ turns one into s = z·φ. So for each group of workers:

1. Take made-up rows whose (s, t) have the group's means, covariance and kurtosis.
2. Fit R/w on them by a cubic in s and t.
3. Sum w·z times that cubic over the real rows, which the moments give exactly.

This is exact if all of a site's rows move alike, however far. So it mends a site whose rate is unlike the
others', or that had no events. The misfit of step 2 bounds the error that is left. It grows with t, and is
taken relative to w, so it does not vanish where a site's curvature did. A quadratic "distance" gives a
straight line in place of the cubic.
"""

from functools import cached_property
from math import factorial

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from fedshot.arrays import Floats
from fedshot.methods.polynomials import Monomials
from fedshot.methods.row_polynomials import slope_as_sent
from fedshot.models.newton import Derivatives
from fedshot.models.quadratic import at_least, spectrum
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import intercept_direction, tail_factor, typical_offset

# Gauss-Hermite rules for t, and for the part of s that t does not explain.
T_NODES, T_WEIGHTS = hermegauss(5)
S_NODES, S_WEIGHTS = hermegauss(4)
FARTHEST_ETA = 30.0  # for a made-up row, so that its curvature is neither zero nor infinite
LARGEST_GROWTH = 30.0  # of the line in `meat`; read from further away, a polynomial is mostly rounding
STEEP_MARGIN = 1.5  # on the meat of a site that no line follows; a quadratic falls short of exp 2t in a tail
# The bound is reached only if the misfit lines up with a column in every group, which is likelier for a
# straight line or a long tail. So much of it goes into the intervals, by the moments' degree. Less would
# narrow them, and miss more; benchmarks/verdict.py checks both.
ALIGNED = {2: 0.75, 4: 0.5}


class RowMoments:
    """Σ w·tᵃ·sᵇ over each group's rows, alone and times z or z·zᵀ, at one point φ."""

    def __init__(self, plan: Plan, monomials: Monomials, distance: Floats, point: Floats) -> None:
        self.degree, self.point, intercept = monomials.degree, point, intercept_direction(plan)
        self._monomials, self._distance = monomials, distance
        self._derivatives: dict[tuple[int, int], Derivatives] = {}  # by powers of t and of s
        for b in range(self.degree + 1):
            lowered = distance
            for a in range(self.degree - b, -1, -1):
                self._derivatives[a, b] = monomials.derivatives(lowered, point)
                lowered = monomials.along(lowered, intercept)
            distance = monomials.along(distance, point)

    def total(self, a: int, b: int, order: int = 0) -> Floats:
        """(groups,), (groups, d) or (groups, d, d), for an order of 0, 1 or 2."""
        own = self._derivatives[a + order, b]
        return (own.value, own.gradient, own.curvature)[order] * (factorial(a) / factorial(self.degree))

    @cached_property
    def weights(self) -> Floats:
        """(groups,) Σ w."""
        return np.maximum(self.total(0, 0), 1e-100)

    def mean(self, a: int, b: int = 0) -> Floats:
        """(groups,). A group whose weight is lost in rounding is held to moves that a row could make."""
        largest = (2 * FARTHEST_ETA) ** (a + b)
        return np.asarray(np.clip(self.total(a, b) / self.weights, -largest, largest))

    def uneven_moves(self) -> Floats:
        """(d, d) Σ w·(t − its group's mean)²·z·zᵀ over all rows. It takes a quartic."""
        shift, (plain, by_move, by_square) = self.mean(1), (self.total(a, 0, order=2) for a in range(3))
        return np.asarray(
            by_square.sum(axis=0) + np.tensordot(shift**2, plain, 1) - np.tensordot(2 * shift, by_move, 1)
        )

    def by_leverage(self, curvature: Floats) -> Floats:
        """(d, d) Σ w·z·zᵀ over all rows, each times its leverage z·curvature⁻¹·z. It takes a quartic."""
        eigenvalues, eigenvectors, clear = spectrum(curvature)
        monomials, distance = self._monomials, self._distance.sum(axis=0, keepdims=True)
        total: Floats = np.zeros_like(curvature)
        for axis in (eigenvectors[:, clear] / np.sqrt(eigenvalues[clear])).T:
            twice = monomials.along(monomials.along(distance, axis), axis)
            total += monomials.derivatives(twice, self.point).curvature[0] / factorial(4)
        return total

    @cached_property
    def kurtosis(self) -> Floats:
        """(groups,) of t, and at least the normal distribution's."""
        if self.degree < 4:
            return np.full(len(self.weights), 3.0)
        first, second, third, fourth = (self.mean(a) for a in range(1, 5))
        central = fourth - 4 * third * first + 6 * second * first**2 - 3 * first**4
        # The variance is given a floor, since below that the fourth moment is rounding error.
        return np.asarray(np.maximum(central / np.maximum(second - first**2, 1e-3) ** 2, 3))


class Remainder:
    """Of each group's polynomials, at the point of its moments."""

    def __init__(self, plan: Plan, moments: RowMoments, loss_degree: int) -> None:
        self.plan, self.moments, self._rows = plan, moments, _MadeUpRows(moments)
        t = self._rows.t
        u = np.clip(self._rows.s + typical_offset(plan) - t, -FARTHEST_ETA, FARTHEST_ETA)
        label = plan.model.mean(u)  # so that the slope at u is zero
        at_u, exact = plan.model.rows_at(u, label), plan.model.rows_at(u + t, label).expand(np.zeros(1))
        self._w = w = np.maximum(at_u.expand(np.zeros(1)).curvatures, 1e-100)
        slope, curvature = slope_as_sent(at_u, loss_degree, t)
        self._growth, self._growth_as_sent = exact.slopes / w, slope / w  # of the slope, from u to the answer

        # For each group, (d,) and (d, d), to be added to its own.
        self.gradient, misfit = self._rows.summed(self._growth - self._growth_as_sent, order=1)
        self.curvature, misfit_of_curvature = self._rows.summed((exact.curvatures - curvature) / w, order=2)

        # (d, d) each. By Cauchy-Schwarz, a group's error along v is at most its misfit times √(Σ w · Σ
        # w·(z·v)²).
        aligned = np.minimum(ALIGNED[moments.degree] * np.sqrt(moments.kurtosis / 3), 1)
        if moments.degree == 2:  # which shows no kurtosis, so the made-up rows have no long tail
            aligned *= tail_factor(plan)
        misfit, curvatures = aligned * misfit, moments.total(0, 0, order=2)
        self.error = (misfit @ moments.weights) * np.tensordot(misfit, curvatures, 1)
        self.curvature_error = np.tensordot(ALIGNED[moments.degree] * misfit_of_curvature, curvatures, 1)

    def meat(self, monomials: Monomials, polynomials: Floats, summed_slopes: Floats) -> Floats:
        """(d, d) Σ score·scoreᵀ. `summed_slopes` has each group's Σ slope, as its loss polynomial gives it.

        A quartic meat has each slope grow by w·t. So it is read at another point, where t is the straight
        line that follows the true growth best. The made-up rows then supply only what that line misses.
        """
        rows, w, moments = self._rows, self._w, self.moments
        level, incline = np.clip(rows.line(self._growth, weights=w), -LARGEST_GROWTH, LARGEST_GROWTH)
        moves = np.linalg.pinv(moments.total(0, 0, order=2), 1e-9) @ moments.total(1, 0, order=1)[..., None]
        points = moments.point + np.outer(level, intercept_direction(self.plan))
        points += (incline - 1)[:, None] * moves[..., 0]
        as_sent = sum(
            monomials.derivatives(own[None], point).curvature[0]
            for own, point in zip(polynomials, points, strict=True)
        )

        # Real rows have slopes at u too. Their mean is what the polynomial's own growth does not explain.
        at_u = np.clip(summed_slopes / moments.weights - rows.mean(self._growth_as_sent), -1e30, 1e30)[
            :, None
        ]
        line = level[:, None] + incline[:, None] * rows.t if monomials.degree == 4 else 0
        left = w * ((at_u + self._growth) ** 2 - (at_u + line) ** 2)
        # Where the line fits, the shape of what is left depends on the real tails, so only its mean is used.
        is_followed = np.maximum(np.abs(level), np.abs(incline)) < LARGEST_GROWTH
        margin = 1.0 if self.plan.model.largest_curvature else STEEP_MARGIN
        left = np.where(is_followed[:, None], rows.mean(left)[:, None], margin * left)
        missed, _ = rows.summed(left, order=2)
        # They know too little of the largest counts to take anything away, which could narrow an interval.
        return np.asarray(as_sent + sum(at_least(own, 0) for own in missed))


class _MadeUpRows:
    """(groups, rows) values of t and s, and each row's share of its group's curvature."""

    def __init__(self, moments: RowMoments) -> None:
        self.moments = moments
        mean_t, mean_s = moments.mean(1), moments.mean(0, 1)
        variance_t = np.maximum(moments.mean(2) - mean_t**2, 1e-12)
        variance_s = np.maximum(moments.mean(0, 2) - mean_s**2, 1e-12)
        correlation = np.clip(
            (moments.mean(1, 1) - mean_t * mean_s) / np.sqrt(variance_t * variance_s), -1, 1
        )

        # A long tail is a share of the rows with a wider normal distribution, and the rest at the mean.
        in_tail, normal = 3 / moments.kurtosis[:, None], T_WEIGHTS / T_WEIGHTS.sum()
        t_shares = in_tail * normal + (1 - in_tail) * (np.abs(T_NODES) < 1e-9)
        standard_t = np.repeat(T_NODES / np.sqrt(in_tail), len(S_NODES), axis=1)
        standard_s = correlation[:, None] * standard_t
        standard_s += np.sqrt(1 - correlation**2)[:, None] * np.tile(S_NODES, len(T_NODES))

        self.shares = np.kron(t_shares, S_WEIGHTS / S_WEIGHTS.sum())
        self.t = np.clip(
            mean_t[:, None] + np.sqrt(variance_t)[:, None] * standard_t, -FARTHEST_ETA, FARTHEST_ETA
        )
        self.s = mean_s[:, None] + np.sqrt(variance_s)[:, None] * standard_s

    def mean(self, values: Floats) -> Floats:
        return np.asarray((self.shares * values).sum(axis=1))

    def line(self, values: Floats, weights: Floats) -> Floats:
        """(2, groups) the level and incline of the weighted least-squares line through the values, in t."""
        design = np.stack([np.ones_like(self.t), self.t], axis=2)
        return _fit(design, values, self.shares * weights)[..., 0].T

    def summed(self, values: Floats, order: int) -> tuple[Floats, Floats]:
        """Σ w·f times z or z·zᵀ over the real rows, for the polynomial f that fits these values best.

        Also (groups,) the root mean square of its misfit.
        """
        highest = self.moments.degree - order
        powers = [(a, b) for a in range(highest + 1) for b in range(highest + 1 - a)]
        design = np.stack([self.t**a * self.s**b for a, b in powers], axis=2)
        fit = _fit(design, values, self.shares)
        totals = np.array([self.moments.total(a, b, order) for a, b in powers])
        misfit = np.sqrt(self.mean((values - (design @ fit)[..., 0]) ** 2))
        return np.einsum("gp,pg...->g...", fit[..., 0], totals), misfit


def _fit(design: Floats, values: Floats, weights: Floats) -> Floats:
    """Least squares for each group, without the directions that would only magnify rounding."""
    roots = np.sqrt(weights)
    return np.asarray(np.linalg.pinv(design * roots[..., None], 1e-9) @ (values * roots)[..., None])
