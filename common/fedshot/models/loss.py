"""Models whose loss is a sum over rows, as in a generalised linear model.

A `Loss` gives one row's loss ℓ(η, y) and two derivatives. With η = z·φ + offset, a worker's objective is then

    f(φ) = mean ℓ(η, y)        ∇f = mean ℓ′·z        ∇²f = mean ℓ″·z·zᵀ
"""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from fedshot.arrays import FEW_COLUMNS, ROWS_IN_CACHE, Floats, Ints, dot
from fedshot.errors import InputError
from fedshot.models.model import Model
from fedshot.models.newton import Derivatives
from fedshot.models.objective import Expansion, Objective, Smoothing
from fedshot.models.rows import Batch
from fedshot.models.smoothing import smoothed_derivatives

# The moves in eta at which `cubic_slopes` matches a row's slope: Chebyshev's four points. A wider span suits
# sites that differ more, and is less exact for those that are alike. Workers of all versions use this one.
CUBIC_NODES = 0.35 * np.cos(np.pi * (np.arange(4) + 0.5) / 4)
CUBIC_FROM_VALUES = np.linalg.inv(np.vander(CUBIC_NODES, increasing=True))


class Loss(Model):
    """A convex function of one row's linear predictor `eta`, given its label `y`."""

    additive = True

    @abstractmethod
    def value(self, eta: Floats, y: Floats) -> Floats: ...

    @abstractmethod
    def slope(self, eta: Floats, y: Floats) -> Floats:
        """The first derivative in eta."""

    @abstractmethod
    def curvature(self, eta: Floats, y: Floats) -> Floats:
        """The second derivative in eta."""

    def safe_curvature(self, eta: Floats, y: Floats) -> Floats:
        """A curvature with which a long Newton step does not overshoot."""
        return self.curvature(eta, y)

    def mean(self, eta: Floats) -> Floats:
        """By default the label that eta fits exactly, at which the slope is zero."""
        from scipy.optimize import elementwise

        def slope_at(y: Floats, eta: Floats) -> Floats:
            return self.slope(eta, y)

        # The search grows outward from between 0 and 1, where labels of any kind can have their mean.
        only_positive = self.bad_labels(np.array([-1.0])) is not None
        with np.errstate(all="ignore"):
            bracket = elementwise.bracket_root(
                slope_at, 0.25, 0.75, xmin=0.0 if only_positive else None, args=(eta,)
            )
            root = elementwise.find_root(slope_at, bracket.bracket, args=(eta,))
        if not (root.success | np.isnan(eta)).all():
            raise InputError(f"no label makes the slope of {type(self).__name__} zero; give it a `mean`")
        return np.asarray(root.x)

    def typical_curvature(self, mean: float) -> float:
        return float(self.curvature(np.array([self.link(mean)]), np.array([mean]))[0])

    def objective(self, batch: Batch) -> Objective:
        return RowSumObjective(self, batch.x, batch.columns["response"], batch.columns["offset"])


@dataclass(frozen=True)
class RowSumObjective(Objective):
    loss: Loss
    z: Floats  # (k, n, d)
    y: Floats  # (k, n)
    offset: Floats  # (k, n)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.z.shape

    @property
    def quadratic(self) -> bool:
        return self.loss.quadratic

    def select(self, workers: Ints) -> "RowSumObjective":
        return replace(self, z=self.z[workers], y=self.y[workers], offset=self.offset[workers])

    def subset(self, rows: Ints | slice) -> "RowSumObjective":
        if isinstance(rows, slice):
            return replace(self, z=self.z[:, rows], y=self.y[:, rows], offset=self.offset[:, rows])
        index = rows + self.rows * np.arange(self.workers)[:, None]
        z = self.z.reshape(-1, self.d).take(index, axis=0)
        return replace(self, z=z, y=self.y.take(index), offset=self.offset.take(index))

    def gradient(self, points: Floats) -> Floats:
        return self._gradient(self._eta(points))

    def gradients_at(self, points: Floats) -> Floats:
        eta = self.z @ points.T + self.offset[..., None]
        return np.asarray(self.loss.slope(eta, self.y[..., None]).mT @ self.z / self.rows)

    def derivatives(self, points: Floats) -> Derivatives:
        eta = self._eta(points)
        value = self.loss.value(eta, self.y).mean(axis=1)
        return Derivatives(value, self._gradient(eta), self._curvature(eta))

    def expand(
        self, centres: Floats, basis: Floats | None = None, smoothing: Smoothing | None = None
    ) -> Expansion:
        eta = self._eta(centres)
        directions = self.z if basis is None else self.z @ basis
        if smoothing is None or self.quadratic:
            return Expansion(directions, self.loss.slope(eta, self.y), self.loss.curvature(eta, self.y))
        eta_variance = np.square(directions).sum(axis=2) * smoothing.centre_variance
        slopes, curvatures = smoothed_derivatives(
            self.loss, eta, self.y, eta_variance, smoothing.row_dispersion
        )
        if smoothing.curvature_damping:
            curvatures += smoothing.curvature_damping * (self.loss.safe_curvature(eta, self.y) - curvatures)
        return Expansion(directions, slopes, curvatures)

    def cubic_slopes(self, centres: Floats) -> Floats:
        eta = self._eta(centres)
        slopes = np.moveaxis(np.array([self.loss.slope(eta + move, self.y) for move in CUBIC_NODES]), 0, -1)
        return np.array([dot(slopes, weights) for weights in CUBIC_FROM_VALUES])

    @property
    def _tiny(self) -> bool:
        """numpy is slow at products of many tiny matrices, so those are taken column by column."""
        return self.rows == 1 and self.d <= FEW_COLUMNS

    def _eta(self, points: Floats) -> Floats:
        if self._tiny:
            return dot(self.z[:, 0], points)[..., None] + self.offset
        return np.asarray((self.z @ np.ascontiguousarray(points)[..., None])[..., 0] + self.offset)

    def _gradient(self, eta: Floats) -> Floats:
        slopes = self.loss.slope(eta, self.y)
        if self.rows == 1:
            return np.multiply(self.z[:, 0], slopes, order="F" if self._tiny else "C")
        return np.asarray((slopes[:, None, :] @ self.z)[:, 0] / self.rows)

    def _curvature(self, eta: Floats) -> Floats:
        weights, total = self.loss.curvature(eta, self.y)[..., None], np.zeros(())
        for first in range(0, self.rows, ROWS_IN_CACHE):
            part = np.s_[:, first : first + ROWS_IN_CACHE]
            total = total + (self.z[part] * weights[part]).mT @ self.z[part]
        return np.asarray(total / self.rows)
