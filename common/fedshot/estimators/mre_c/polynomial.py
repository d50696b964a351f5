"""Polynomials that stand in for the expected loss near its minimiser."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from fedshot.arrays import Floats, Ints

NEWTON_STEPS = 50


@dataclass(frozen=True)
class Basis:
    """The monomials of (φ − centre)/radius from degree 1 up, lowest first."""

    centre: Floats
    radius: float
    degree: int

    @property
    def powers(self) -> Ints:
        return _powers(len(self.centre), self.degree)

    def gradients(self, points: Floats) -> Floats:
        """(k, d, monomials) at (k, d) points."""
        return self._derivatives(points, np.eye(len(self.centre), dtype=np.int64))

    def curvatures(self, point: Floats) -> Floats:
        """(d, d, monomials)."""
        axes = np.eye(len(point), dtype=np.int64)
        orders = (axes[:, None] + axes).reshape(-1, len(point))
        return self._derivatives(point[None], orders).reshape(len(point), len(point), -1)

    def minimise(self, coefficients: Floats) -> Floats:
        """Newton's method from the centre, kept within the radius and the search box."""
        low, high = np.maximum(self.centre - self.radius, -1), np.minimum(self.centre + self.radius, 1)
        point = self.centre
        for _ in range(NEWTON_STEPS):
            gradient = self.gradients(point[None])[0] @ coefficients
            free = ~((point <= low) & (gradient > 0) | (point >= high) & (gradient < 0))
            sizes, axes = np.linalg.eigh((self.curvatures(point) @ coefficients)[free][:, free])
            # Noise can bend the polynomial downwards; the step must go downhill all the same.
            step = np.zeros_like(point)
            step[free] = axes @ (gradient[free] @ axes / (np.abs(sizes) + 1e-100))
            length = np.abs(step).max() / self.radius
            point = np.clip(point - step / max(1, 4 * length), low, high)
            if length < 1e-9:
                break
        return point

    def _derivatives(self, points: Floats, orders: Ints) -> Floats:
        """(k, orders, monomials), where a row of `orders` says how often to differentiate along each axis."""
        scaled = (points - self.centre) / self.radius
        result = np.ones((len(points), len(orders), len(self.powers)))
        for axis, powers in enumerate(self.powers.T):
            order = orders[:, axis, None]
            factor = np.where(order > 0, powers, 1) * np.where(order > 1, powers - 1, 1) / self.radius**order
            table = np.vander(scaled[:, axis], self.degree + 1, increasing=True)
            result *= factor * table[:, np.maximum(powers - order, 0)]
        return result


@cache
def _powers(d: int, degree: int) -> Ints:
    monomials = (m for size in range(1, degree + 1) for m in combinations_with_replacement(range(d), size))
    return np.array([np.bincount(monomial, minlength=d) for monomial in monomials])
