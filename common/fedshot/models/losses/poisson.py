"""Poisson regression, for counts: ℓ = exp η − y·η."""

import math

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.loss import Loss

LARGEST_ETA = 100.0  # far above any count and far below overflow; past it, exp continues as its tangent
RAREST = 1e-4  # a declared mean of 0 is taken to be this


class Poisson(Loss):
    canonical = True
    radius = 1.0

    def value(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(self.mean(eta) * (1 + np.maximum(eta - LARGEST_ETA, 0)) - y * eta)

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return self.mean(eta) - y

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return self.mean(eta)

    def mean(self, eta: Floats) -> Floats:
        return np.exp(np.minimum(eta, LARGEST_ETA))

    def link(self, mean: float) -> float:
        return math.log(max(mean, RAREST))

    def bad_labels(self, y: Floats) -> str | None:
        return None if (y >= 0).all() else "zero or more"
