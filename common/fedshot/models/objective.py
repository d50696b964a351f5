"""A batch of workers' losses as functions of the standardised coefficients φ. It is all that a method sees.

Each worker's numbers are the same, to the last bit, in any batch. A real worker is a batch of one.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.models.newton import Function


@dataclass(frozen=True)
class Expansion:
    """Each worker's summed loss near a centre, to second order. After a move u it has grown by

        Σ slope·(direction·u) + curvature·(direction·u)²/2

    The sum has a part for each row.
    """

    directions: Floats  # (k, n, d)
    slopes: Floats  # (k, n)
    curvatures: Floats  # (k, n), none negative

    @property
    def gradient(self) -> Floats:
        """(k, d)."""
        return np.asarray((self.slopes[:, None, :] @ self.directions)[:, 0])

    @property
    def scores(self) -> Floats:
        """(k, n, d) each row's part of the gradient."""
        return self.directions * self.slopes[..., None]

    def curvature_factor(self, weight: float = 1.0) -> Floats:
        """(k, n, d) a matrix A for which AᵀA is the curvature, times the weight."""
        return np.asarray(self.directions * np.sqrt(self.curvatures * weight)[..., None])

    @property
    def working_residuals(self) -> Floats:
        """(k, n) b such that the expansion is ‖A·u − b‖²/2, plus a constant. No curvature may be zero."""
        return np.asarray(-self.slopes / np.sqrt(self.curvatures))


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    """Asks for an expansion that holds around the final answer, when the centre is only a rough guess."""

    centre_variance: float  # of each coordinate of the centre, about the final answer
    dispersion: float  # a row's variance of the slope, over its curvature
    curvature_damping: float  # from 0 to 1: how far to raise the curvature, so that no step overshoots


class Objective(Function):
    """Each worker's mean loss over its n rows, with no penalty.

    Points and centres are (k, d), one for each worker, or (d,), one for all.
    """

    convex = True

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """(k, n, d)."""

    @property
    def workers(self) -> int:
        return self.shape[0]

    @property
    def rows(self) -> int:
        """Of each worker."""
        return self.shape[1]

    @property
    def d(self) -> int:
        return self.shape[2]

    @abstractmethod
    def select(self, workers: Ints) -> "Objective": ...

    @abstractmethod
    def subset(self, rows: Ints | slice) -> "Objective":
        """The loss of only some rows: (k, count) of them for each worker, or one slice for all."""

    @abstractmethod
    def gradient(self, points: Floats) -> Floats:
        """(k, d)."""

    @abstractmethod
    def gradients_at(self, points: Floats) -> Floats:
        """(k, count, d) every worker's gradient at each of (count, d) points."""

    @abstractmethod
    def expand(
        self, centres: Floats, basis: Floats | None = None, smoothing: Smoothing | None = None
    ) -> Expansion:
        """Taylor's, unless it is smoothed. With a (d, d) basis, it is in u, where φ = centre + basis·u."""

    @abstractmethod
    def cubic_slopes(self, centres: Floats) -> Floats:
        """(4, k, n) two orders more than `expand`: each slope as a cubic in direction·u, constant first."""
