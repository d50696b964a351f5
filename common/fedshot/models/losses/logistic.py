import math

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.losses.base import Loss


class Logistic(Loss):
    """The negative log-likelihood of labels 0 and 1."""

    steepest = 1.0

    def value(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta))) - y * eta)

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(0.5 + 0.5 * np.tanh(0.5 * eta) - y)

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        odds = np.exp(-np.abs(eta))
        return np.asarray(odds / (1 + odds) ** 2)

    def bad_labels(self, y: Floats) -> str | None:
        return None if ((y == 0) | (y == 1)).all() else "0 or 1"

    def link(self, mean: float) -> float:
        share = min(max(mean, 1e-4), 1 - 1e-4)
        return math.log(share / (1 - share))
