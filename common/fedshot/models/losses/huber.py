"""Huber's robust loss (1964): half the squared residual up to a threshold, and linear beyond it."""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.loss import Loss


@dataclass(frozen=True)
class Huber(Loss):
    threshold: float = 1.345  # 95% as efficient as least squares, if the errors are normal

    scaled = True
    radius = 1.5
    smooth = False
    largest_curvature = 1.0

    def value(self, eta: Floats, y: Floats) -> Floats:
        slope = self.slope(eta, y)
        return slope * (eta - y - slope / 2)

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return np.clip(eta - y, -self.threshold, self.threshold)

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return (np.abs(eta - y) <= self.threshold).astype(np.float64)

    def safe_curvature(self, eta: Floats, y: Floats) -> Floats:
        """The weight of iteratively reweighted least squares."""
        return np.asarray(self.threshold / np.maximum(np.abs(eta - y), self.threshold))

    def mean(self, eta: Floats) -> Floats:
        return eta

    def bend_length(self, residual_spread: float) -> float:
        return min(residual_spread, self.threshold)

    def third_derivative_ratio(self, curvature: float) -> float:
        """The curvature is the share of residuals within the threshold. A move takes some out on one side and
        brings others in on the other, so most of the change cancels.
        """
        return 1 / 6
