"""Logistic regression, for labels 0 and 1: ℓ = log(1 + exp η) − y·η."""

import math

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.loss import Loss

RAREST = 1e-4  # a declared mean of 0 or 1 is taken to be this far from it


class Logistic(Loss):
    canonical = True
    largest_slope = 1.0
    largest_curvature = 0.25

    def value(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta))) - y * eta)

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return self.mean(eta) - y

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        odds = np.exp(-np.abs(eta))
        return np.asarray(odds / (1 + odds) ** 2)

    def mean(self, eta: Floats) -> Floats:
        return np.asarray(0.5 + 0.5 * np.tanh(0.5 * eta))  # 1/(1 + exp −η), which cannot overflow

    def link(self, mean: float) -> float:
        share = min(max(mean, RAREST), 1 - RAREST)
        return math.log(share / (1 - share))

    def third_derivative_ratio(self, curvature: float) -> float:
        """It is |1 − 2p|. Even where the mean p is a half, the rows' own are spread about it."""
        return math.sqrt(max(1 - 4 * curvature, 0.25))

    def bad_labels(self, y: Floats) -> str | None:
        return None if ((y == 0) | (y == 1)).all() else "0 or 1"
