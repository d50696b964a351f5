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

    For a loss that adds over rows, each part is a row, and its direction is that row's z. Any other loss may
    choose its parts freely, as long as three things hold: the parts' scores add up to the gradient, they are
    independent enough to serve as the meat of a sandwich, and `curvature_factor` gives the curvature. It can
    list its score residuals with slope 1 and curvature 0, and then a factor's rows with slope 0 and curvature
    1.
    """

    directions: Floats  # (k, parts, d)
    slopes: Floats  # (k, parts)
    curvatures: Floats  # (k, parts), none negative

    @property
    def gradient(self) -> Floats:
        """(k, d)."""
        return np.asarray((self.slopes[:, None, :] @ self.directions)[:, 0])

    @property
    def scores(self) -> Floats:
        """(k, parts, d) each one's share of the gradient."""
        return self.directions * self.slopes[..., None]

    def curvature_factor(self, weight: float = 1.0) -> Floats:
        """(k, parts, d) a matrix A for which AᵀA is the curvature, times the weight."""
        return np.asarray(self.directions * np.sqrt(self.curvatures * weight)[..., None])

    @property
    def working_residuals(self) -> Floats:
        """(k, parts) b such that the expansion is ‖A·u − b‖²/2, plus a constant. No curvature may be zero."""
        return np.asarray(-self.slopes / np.sqrt(self.curvatures))


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    """Asks for an expansion that holds around the final answer, when the centre is only a rough guess."""

    centre_variance: float  # of the centre about the final answer, along each axis of u (see `expand`)
    row_dispersion: float  # one row's variance of the slope, over its curvature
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
    def expand(
        self, centres: Floats, basis: Floats | None = None, smoothing: Smoothing | None = None
    ) -> Expansion:
        """Of the summed loss, which is n times the mean. It is Taylor's, unless the model can smooth it.

        With a (d, d) basis, it is in u, where φ = centre + basis·u.
        """

    # Only a model that is `additive` is asked for the rest.

    def gradient(self, points: Floats) -> Floats:
        """(k, d), without the cost of the other `derivatives`."""
        raise NotImplementedError

    def gradients_at(self, points: Floats) -> Floats:
        """(k, count, d) every worker's gradient at each of (count, d) points."""
        raise NotImplementedError

    def subset(self, rows: Ints | slice) -> "Objective":
        """The loss of only some rows: (k, count) of them for each worker, or one slice for all."""
        raise NotImplementedError

    def cubic_slopes(self, centres: Floats) -> Floats:
        """(4, k, n) two orders more than `expand`: each slope as a cubic in direction·u, constant first."""
        raise NotImplementedError
