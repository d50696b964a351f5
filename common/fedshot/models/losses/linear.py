import numpy as np

from fedshot.arrays import Floats
from fedshot.models.losses.base import Loss


class Linear(Loss):
    """Half the squared residual."""

    quadratic = True
    scaled = True
    radius = 1.5

    def value(self, eta: Floats, y: Floats) -> Floats:
        return (eta - y) ** 2 / 2

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return eta - y

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return np.ones_like(eta)
