"""Distributions of rows whose expected loss has a known minimiser."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from fedshot.arrays import FEW_COLUMNS, Floats, dot
from fedshot.models import Loss, register_loss
from fedshot.models.rows import Batch
from fedshot.protocol.noise import Noise
from fedshot.study import Column

LARGEST_NORMAL = 7.0  # no draw of `normals` is larger in size


def normals(noise: Noise, count: int) -> Floats:
    """(k, count) standard normal numbers, by Box and Muller: two from each word."""
    halves = noise.words(-(-count // 2)).astype("<u8", copy=False).view("<i4")
    radius = np.sqrt(-2 * np.log(np.abs(halves[:, 0::2].astype(np.float32) + np.float32(0.5)) / 2**31))
    angle = halves[:, 1::2].astype(np.float32) * np.float32(np.pi / 2**31)
    values = np.empty(halves.shape)
    values[:, 0::2], values[:, 1::2] = radius * np.cos(angle), radius * np.sin(angle)
    return values[:, :count]


def _normal_column(spread: float, centre: float = 0.0) -> Column:
    return Column(
        range=(centre - LARGEST_NORMAL * spread, centre + LARGEST_NORMAL * spread),
        centre=centre,
        spread=spread,
    )


class Problem(ABC):
    """Unless a problem says otherwise, x ~ N(0, I) and θ* ~ U[0, 1]^d."""

    study: ClassVar[dict[str, Any]]  # its keys of the study file
    column: ClassVar[Column] = _normal_column(1.0)

    def parameter(self, uniform: Floats) -> Floats:
        """θ*, from d uniform numbers."""
        return uniform

    def minimiser(self, parameter: Floats) -> Floats:
        return parameter

    def draw(self, parameter: Floats, noise: Noise, n: int) -> Batch:
        x = self._design(noise, n, len(parameter))
        return Batch(x, {"response": self.labels(_predict(x, parameter), noise.stream(0))})

    @abstractmethod
    def labels(self, eta: Floats, noise: Noise) -> Floats: ...

    @abstractmethod
    def response(self, d: int) -> Column:
        """What the study declares of y. It is the same for every θ*."""

    def offset(self, d: int) -> Column | None:
        return None

    def _design(self, noise: Noise, n: int, d: int) -> Floats:
        return np.ascontiguousarray(normals(noise, n * d)).reshape(-1, n, d)


class Ridge(Problem):
    """The paper's first: y = x·θ* + N(0, 0.01), and the loss (x·θ − y)² + 0.1‖θ‖²."""

    study: ClassVar = {"family": "linear", "ridge": 0.1, "box": (0.0, 1.0)}

    def minimiser(self, parameter: Floats) -> Floats:
        return parameter / 1.1

    def labels(self, eta: Floats, noise: Noise) -> Floats:
        return np.asarray(eta + 0.1 * normals(noise, eta.shape[1]))

    def response(self, d: int) -> Column:
        return _normal_column((d / 3 + 0.01) ** 0.5)


class Logistic(Problem):
    """The paper's second."""

    study: ClassVar = {"family": "logistic", "box": (0.0, 1.0)}

    def labels(self, eta: Floats, noise: Noise) -> Floats:
        return np.asarray(noise.uniform(eta.shape[1]) * (1 + np.exp(-eta)) < 1, np.float64)

    def response(self, d: int) -> Column:
        return Column(range=(0, 1), centre=0.5, spread=0.5)


class KinkedLoss(Loss):
    """η²/2 − yη below η = 0, and with four times the curvature above."""

    smooth = False

    def value(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(eta * (self.curvature(eta, y) * eta / 2 - y))

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return np.asarray(eta + 3 * np.maximum(eta, 0) - y)

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return 1 + 3.0 * (eta > 0)


register_loss("kinked", KinkedLoss)


class Kinked(Problem):
    """η = x·(θ − θ*) and y ~ N(0, 1). Every row has its kink at θ*, and x ≥ 0, so no mean smooths it away."""

    study: ClassVar = {"family": "kinked", "box": (0.0, 1.0)}
    column = Column(range=(0, LARGEST_NORMAL), centre=0.8, spread=0.6)

    def draw(self, parameter: Floats, noise: Noise, n: int) -> Batch:
        x = np.abs(self._design(noise, n, len(parameter)))
        eta = _predict(x, parameter)
        return Batch(x, {"response": self.labels(eta, noise.stream(0)), "offset": -eta})

    def labels(self, eta: Floats, noise: Noise) -> Floats:
        return np.ascontiguousarray(normals(noise, eta.shape[1]))

    def response(self, d: int) -> Column:
        return _normal_column(1.0)

    def offset(self, d: int) -> Column | None:
        return Column(range=(-LARGEST_NORMAL * d, 0), centre=-0.4 * d, spread=0.4 * d**0.5)


class Poisson(Problem):
    """Counts with mean exp(x·θ*), where θ* ~ U[0, 1]^d / (2√d)."""

    study: ClassVar = {"family": "poisson"}

    def parameter(self, uniform: Floats) -> Floats:
        return np.asarray(uniform / (2 * len(uniform) ** 0.5))

    def labels(self, eta: Floats, noise: Noise) -> Floats:
        mean, left = np.exp(eta).ravel(), noise.uniform(eta.shape[1]).ravel()
        counts, active, chance = np.zeros(len(mean)), np.arange(len(mean)), np.exp(-mean)
        while len(active):  # walk up each distribution until the uniform number is used up
            going = (left > chance) & (chance > 0)
            active, left = active[going], (left - chance)[going]
            counts[active] += 1
            chance = chance[going] * mean[active] / counts[active]
        return counts.reshape(eta.shape)

    def response(self, d: int) -> Column:
        return Column(range=(0, 50), centre=1.0, spread=1.1)


class Huber(Problem):
    """y = x·θ* + N(0, 1), with the noise of one row in ten five times as large."""

    study: ClassVar = {"family": "huber", "threshold": 1.345}

    def labels(self, eta: Floats, noise: Noise) -> Floats:
        n = eta.shape[1]
        return eta + normals(noise, n) * np.where(noise.stream(0).uniform(n) < 0.1, 5, 1)

    def response(self, d: int) -> Column:
        spread = (d / 3 + 3.4) ** 0.5
        return Column(
            range=(-3 * LARGEST_NORMAL * spread, 3 * LARGEST_NORMAL * spread), centre=0.0, spread=spread
        )


def _predict(x: Floats, parameter: Floats) -> Floats:
    return dot(x, parameter) if len(parameter) <= FEW_COLUMNS else x @ parameter


PROBLEMS: dict[str, Problem] = {
    "ridge": Ridge(),
    "logistic": Logistic(),
    "kinked": Kinked(),
    "poisson": Poisson(),
    "huber": Huber(),
}
