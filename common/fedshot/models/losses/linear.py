"""Least squares: ℓ = (η − y)²/2."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.loss import Loss


class Linear(Loss):
    scaled = True
    radius = 1.5  # a standardised coefficient passes 1 only where columns are correlated
    quadratic = canonical = True
    largest_curvature = 1.0

    def value(self, eta: Floats, y: Floats) -> Floats:
        return (eta - y) ** 2 / 2

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return eta - y

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return np.ones_like(eta)

    def mean(self, eta: Floats) -> Floats:
        return eta
