"""The losses of a batch of workers, as functions of the standardised coefficients φ."""

from dataclasses import dataclass, replace

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.models.losses import Loss

NEWTON_STEPS = 100
HALVINGS = 40
ROWS_AT_ONCE = 2048
LIGHT_PENALTY = 1e-4  # gives a worker with fewer rows than coefficients one minimiser
FEW_COLUMNS = 6  # up to here, a loop over columns beats numpy's product of many tiny matrices


def dot(vectors: Floats, others: Floats) -> Floats:
    """Along the last axis, which is short. Each result is the same, to the last bit, in any batch."""
    total = vectors[..., 0] * others[..., 0]
    for column in range(1, vectors.shape[-1]):
        total += vectors[..., column] * others[..., column]
    return total


@dataclass(frozen=True)
class Quadratic:
    """φᵀ·curvature·φ/2 + slope·φ."""

    curvature: Floats  # (d, d)
    slope: Floats  # (d,)

    @classmethod
    def around(cls, centre: Floats, curvature: Floats) -> "Quadratic":
        return cls(curvature, -curvature @ centre)

    def __add__(self, other: "Quadratic") -> "Quadratic":
        return Quadratic(self.curvature + other.curvature, self.slope + other.slope)

    def __mul__(self, weight: float) -> "Quadratic":
        return Quadratic(self.curvature * weight, self.slope * weight)

    def gradient(self, points: Floats) -> Floats:
        """At (..., d) points."""
        if len(self.slope) <= FEW_COLUMNS:
            columns = [
                dot(points, row) + slope for row, slope in zip(self.curvature.T, self.slope, strict=True)
            ]
            return np.moveaxis(np.array(columns), 0, -1)
        return np.asarray((points[..., None, :] @ self.curvature)[..., 0, :] + self.slope)

    def value(self, points: Floats) -> Floats:
        return np.asarray(((self.gradient(points) + self.slope) * points).sum(axis=-1) / 2)


@dataclass(frozen=True)
class Objectives:
    """Each worker's mean loss over its n rows, with eta = z·φ + offset and no penalty.

    Points are (k, d), one for each worker, or (d,), one for all.
    """

    loss: Loss
    z: Floats  # (k, n, d)
    y: Floats  # (k, n)
    offset: Floats  # (k, n)

    def __getitem__(self, workers: Ints | slice) -> "Objectives":
        return replace(self, z=self.z[workers], y=self.y[workers], offset=self.offset[workers])

    @property
    def n(self) -> int:
        return int(self.z.shape[1])

    def rows(self, chosen: Ints) -> "Objectives":
        """With only these (k, rows) of each worker."""
        index = chosen + self.n * np.arange(len(chosen))[:, None]
        z = self.z.reshape(-1, self.z.shape[2]).take(index, axis=0)
        return replace(self, z=z, y=self.y.take(index), offset=self.offset.take(index))

    def eta(self, points: Floats) -> Floats:
        if self.n == 1 and self.z.shape[2] <= FEW_COLUMNS:
            return dot(self.z[:, 0], points)[..., None] + self.offset
        return np.asarray((self.z @ np.ascontiguousarray(points)[..., None])[..., 0] + self.offset)

    def value(self, points: Floats) -> Floats:
        return np.asarray(self.loss.value(self.eta(points), self.y).mean(axis=1))

    def gradient(self, points: Floats) -> Floats:
        slopes = self.loss.slope(self.eta(points), self.y)
        if self.n == 1:
            return np.multiply(self.z[:, 0], slopes, order="F" if self.z.shape[2] <= FEW_COLUMNS else "C")
        return np.asarray((slopes[:, None, :] @ self.z)[:, 0] / self.n)

    def curvature(self, points: Floats) -> Floats:
        weights, total = self.loss.curvature(self.eta(points), self.y), np.zeros(())
        for first in range(0, self.n, ROWS_AT_ONCE):  # a weighted copy of a large site would leave the cache
            z = self.z[:, first : first + ROWS_AT_ONCE]
            total = total + (z * weights[:, first : first + ROWS_AT_ONCE, None]).mT @ z
        return np.asarray(total / self.n)

    def own_minimisers(self, penalty: Quadratic) -> Floats:
        """The paper's θⁱ: (k, d) points of the search box."""
        origin = np.zeros(self.z.shape[2])
        light = Quadratic.around(origin, LIGHT_PENALTY * np.eye(len(origin)))
        return np.clip(self.minimise(penalty + light, origin)[0], -1, 1)

    def minimise(self, penalty: Quadratic, start: Floats, tolerance: float = 1e-12) -> tuple[Floats, Bools]:
        """Each worker's minimiser of its loss plus the penalty, and whether it was reached.

        Damped Newton steps. Each worker stops by itself, so its answer does not depend on the batch.
        The penalty must make every worker's curvature invertible.
        """
        points = np.broadcast_to(start, (len(self.z), self.z.shape[2])).copy()
        active, rest = np.arange(len(points)), self
        for _ in range(NEWTON_STEPS):
            here = points[active]
            gradient = rest.gradient(here) + penalty.gradient(here)
            step = np.linalg.solve(rest.curvature(here) + penalty.curvature, gradient[..., None])[..., 0]
            if self.loss.quadratic:
                return here - step, np.ones(len(points), bool)
            gain = (gradient * step).sum(axis=1)
            going = np.flatnonzero(gain > tolerance)
            if len(going) < len(active):
                points[active] = here - step
                active, rest = active[going], rest[going]
                here, step, gain = here[going], step[going], gain[going]
            if not len(active):
                break
            points[active] = rest._backtrack(penalty, here, step, gain)
        reached = np.ones(len(points), bool)
        reached[active] = False
        return points, reached

    def _backtrack(self, penalty: Quadratic, here: Floats, step: Floats, gain: Floats) -> Floats:
        before = self.value(here) + penalty.value(here)
        there = here - step
        pending, rest = np.arange(len(here)), self
        for halvings in range(HALVINGS):
            after = rest.value(there[pending]) + penalty.value(there[pending])
            pending = pending[~(after <= before[pending] - 0.1 * gain[pending] / 2**halvings)]
            if not len(pending):
                break
            rest = self[pending]
            there[pending] = here[pending] - step[pending] / 2 ** (halvings + 1)
        return there
