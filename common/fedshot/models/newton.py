"""Newton's method with a backtracking line search (Boyd and Vandenberghe, Convex Optimization, 9.5).

It finds workers' own fits, the pooled fit, and the minimum of every polynomial that the aggregator builds.
It takes k functions at once. Each stops by itself, so its answer does not depend on the others.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fedshot.arrays import Bools, Floats, Ints, dot
from fedshot.models.quadratic import NEGLIGIBLE, Quadratic

MOST_STEPS, MOST_HALVINGS = 100, 60
SUFFICIENT_DECREASE = 0.1  # Armijo's share of the decrease that the gradient predicts


@dataclass(frozen=True)
class Derivatives:
    value: Floats  # (k,)
    gradient: Floats  # (k, d)
    curvature: Floats  # (k, d, d)

    def __getitem__(self, which: Bools) -> "Derivatives":
        return Derivatives(self.value[which], self.gradient[which], self.curvature[which])

    def __setitem__(self, which: Ints, other: "Derivatives") -> None:
        self.value[which] = other.value
        self.gradient[which] = other.gradient
        self.curvature[which] = other.curvature


class Function(ABC):
    """k functions of d variables."""

    # Whether each, with its penalty, curves upward everywhere. One that was fitted to noise need not.
    convex: ClassVar[bool] = False

    @property
    def quadratic(self) -> bool:
        """Whether one step is exact."""
        return False

    @abstractmethod
    def derivatives(self, points: Floats) -> Derivatives:
        """At (k, d) points, one for each function."""

    def select(self, which: Ints) -> "Function":
        """Some of the k. A lone function has nothing to leave out."""
        return self


class Minima(NamedTuple):
    points: Floats  # (k, d)
    converged: Bools  # (k,)


@dataclass(frozen=True, kw_only=True)
class Region:
    """A box to stay in, and how far one step may go along any axis."""

    low: Floats | float
    high: Floats | float
    longest_step: float = np.inf


def minimise(
    function: Function,
    penalty: Quadratic,
    starts: Floats,
    *,
    region: Region | None = None,
    tolerance: float = 1e-12,
) -> Minima:
    """Minimise each function plus the penalty, from (k, d) starts.

    The last step is the first whose Newton decrement, twice the fall that it predicts, is within tolerance.
    """
    points, converged = starts.copy(), np.zeros(len(starts), bool)
    active, here = np.arange(len(starts)), starts
    derivatives = _penalised(function, penalty, here)
    for _ in range(MOST_STEPS):
        step, curves_upward = _newton_step(derivatives, here, function.convex, region)
        exact = function.quadratic and region is None
        finished = exact | (dot(derivatives.gradient, step) <= tolerance)
        if finished.any():
            points[active] = _within(here - step, region)
            converged[active] = finished & curves_upward
            if finished.all():
                break
            going = ~finished
            function = function.select(np.flatnonzero(going))
            active, here, step, derivatives = active[going], here[going], step[going], derivatives[going]
        here, derivatives = _line_search(function, penalty, here, step, derivatives, region)
        points[active] = here
    return Minima(points, converged)


def _penalised(function: Function, penalty: Quadratic, points: Floats) -> Derivatives:
    own, gradient = function.derivatives(points), penalty.gradient(points)
    value = dot(gradient + penalty.slope, points) / 2
    return Derivatives(own.value + value, own.gradient + gradient, own.curvature + penalty.curvature)


def _newton_step(
    derivatives: Derivatives, points: Floats, convex: bool, region: Region | None
) -> tuple[Floats, Bools | bool]:
    """What to subtract from each point, and whether the function curves upward there."""
    gradient, curvature = derivatives.gradient, derivatives.curvature
    if convex and region is None:
        with suppress(np.linalg.LinAlgError):  # beside a huge curvature, rounding can lose the penalty
            return np.linalg.solve(curvature, gradient[..., None])[..., 0], True
    if region is not None:  # an axis on which the point presses against a wall takes no part
        pressed = (points <= region.low) & (gradient > 0) | (points >= region.high) & (gradient < 0)
        curvature = curvature * ~(pressed[:, :, None] | pressed[:, None, :])

    # With the sizes of the eigenvalues the step goes downhill even where the function bends down.
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    sizes = np.abs(eigenvalues)
    negligible = NEGLIGIBLE * sizes.max(axis=1, keepdims=True)
    along = (gradient[:, None, :] @ eigenvectors)[:, 0] / np.where(sizes > negligible, sizes, np.inf)
    step = (eigenvectors @ along[..., None])[..., 0]
    if region is not None:
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / region.longest_step, 1)
    return step, (eigenvalues >= -negligible).all(axis=1)


def _line_search(
    function: Function,
    penalty: Quadratic,
    here: Floats,
    step: Floats,
    before: Derivatives,
    region: Region | None,
) -> tuple[Floats, Derivatives]:
    """The points after the longest of step, step/2, step/4 … that lowers each function enough."""
    there = _within(here - step, region)
    after = _penalised(function, penalty, there)
    for halvings in range(1, MOST_HALVINGS + 1):
        predicted_fall = np.maximum(dot(before.gradient, here - there), 0)
        too_far = np.flatnonzero(~(after.value <= before.value - SUFFICIENT_DECREASE * predicted_fall))
        if not len(too_far):
            return there, after
        there[too_far] = _within(here[too_far] - step[too_far] / 2**halvings, region)
        after[too_far] = _penalised(function.select(too_far), penalty, there[too_far])
    # No step lowers these, so they are at their minimum as far as floating point can tell.
    after.gradient[too_far] = 0
    return there, after


def _within(points: Floats, region: Region | None) -> Floats:
    return points if region is None else np.clip(points, region.low, region.high)
