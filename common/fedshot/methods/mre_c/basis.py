"""The functions from which the refinement builds a stand-in for the expected loss."""

from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement

import numpy as np

from fedshot.arrays import Floats, Ints

BUMP_DEGREE = 3
NEWTON_STEPS = 50


@dataclass(frozen=True)
class Basis:
    """Monomials over a window, lowest degree first, and then bumps at its centre for finer detail.

    With u = (φ − centre)/width, a function is width²·uᵖ, times exp(−‖u‖²/2) in a bump. So a coefficient is
    a curvature, whatever the width.
    """

    centre: Floats
    radius: float  # of the window
    degree: int
    bumps: tuple[float, ...] = ()  # their widths

    def monomials(self, degree: int) -> int:
        """How many functions come first, up to this degree."""
        return len(_powers(len(self.centre), 1, degree))

    def gradients(self, points: Floats) -> Floats:
        """(k, d, functions) at (k, d) points."""
        return self._derivatives(points, np.eye(len(self.centre), dtype=np.int64))

    def curvatures(self, point: Floats) -> Floats:
        """(d, d, functions)."""
        axes = np.eye(len(point), dtype=np.int64)
        orders = (axes[:, None] + axes).reshape(-1, len(point))
        return self._derivatives(point[None], orders).reshape(len(point), len(point), -1)

    def minimise(self, coefficients: Floats) -> Floats:
        """Newton's method from the centre, kept within the window and the search box."""
        low, high = np.maximum(self.centre - self.radius, -1), np.minimum(self.centre + self.radius, 1)
        point, longest = self.centre, min([self.radius / 4, *self.bumps])
        for _ in range(NEWTON_STEPS):
            gradient = self.gradients(point[None])[0] @ coefficients
            free = ~((point <= low) & (gradient > 0) | (point >= high) & (gradient < 0))
            sizes, axes = np.linalg.eigh((self.curvatures(point) @ coefficients)[free][:, free])
            # Noise can bend the fit downwards; the step must go downhill all the same.
            step = np.zeros_like(point)
            step[free] = axes @ (gradient[free] @ axes / (np.abs(sizes) + 1e-100))
            length = np.abs(step).max() / longest
            point = np.clip(point - step / max(1, length), low, high)
            if length < 1e-6:
                break
        return point

    def _derivatives(self, points: Floats, orders: Ints) -> Floats:
        """(k, orders, functions), where a row of `orders` says how often to differentiate along each axis."""
        d, away = len(self.centre), (points - self.centre).T
        blocks = [_block(away, orders, self.radius, _powers(d, 1, self.degree), bump=False)]
        blocks += [_block(away, orders, width, _powers(d, 0, BUMP_DEGREE), bump=True) for width in self.bumps]
        return np.ascontiguousarray(np.concatenate(blocks).T)


def _block(away: Floats, orders: Ints, width: float, powers: Ints, bump: bool) -> Floats:
    """(functions, orders, k) for one width."""
    u, top = away / width, powers.max() + 3
    # table[r, p, j] is the r-th derivative of the factor with power p along axis j.
    table = np.zeros((3, top, *u.shape))
    table[0, 0] = np.exp(-np.minimum(u**2 / 2, 30)) if bump else 1
    for power in range(1, top):
        table[0, power] = table[0, power - 1] * u
    for order in range(1, orders.max() + 1):
        table[order, 1:] = np.arange(1, top)[:, None, None] * table[order - 1, :-1] / width
        if bump:
            table[order, :-1] -= table[order - 1, 1:] / width
    block = np.full((len(powers), len(orders), u.shape[1]), width**2)
    for axis in range(len(u)):
        block *= table[orders[:, axis], powers[:, axis, None], axis]
    return block


@cache
def _powers(d: int, lowest: int, highest: int) -> Ints:
    sizes = range(lowest, highest + 1)
    monomials = (axes for size in sizes for axes in combinations_with_replacement(range(d), size))
    return np.array([[axes.count(axis) for axis in range(d)] for axes in monomials])
