import math

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.losses.base import Loss

LARGEST_ETA = 100.0  # far above any count, far below overflow


class Poisson(Loss):
    """The negative log-likelihood of counts, with a log link."""

    radius = 1.0

    def value(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(self.curvature(eta, y) * (1 + np.maximum(eta - LARGEST_ETA, 0)) - y * eta)

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return self.curvature(eta, y) - y

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return np.exp(np.minimum(eta, LARGEST_ETA))

    def bad_labels(self, y: Floats) -> str | None:
        return None if (y >= 0).all() else "zero or more"

    def link(self, mean: float) -> float:
        return math.log(max(mean, 1e-4))
