import numpy as np

from fedshot.arrays import Floats
from fedshot.models.losses.base import Loss


class Huber(Loss):
    """Half the squared residual up to the threshold, and linear beyond it."""

    smooth = False
    scaled = True
    radius = 1.5

    def value(self, eta: Floats, y: Floats) -> Floats:
        slope = self.slope(eta, y)
        return slope * (eta - y - slope / 2)

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return np.clip(eta - y, -self.threshold, self.threshold)

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return (np.abs(eta - y) <= self.threshold).astype(np.float64)

    def safe_curvature(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(self.threshold / np.maximum(np.abs(eta - y), self.threshold))
