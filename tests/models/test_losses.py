"""Derivatives against finite differences, and the local solver against its own definition."""

import numpy as np
import pytest

import fedshot.simulation  # noqa: F401  registers the kinked loss
from fedshot.models.losses import LOSSES
from fedshot.models.objective import Objectives, Quadratic

STEP = 1e-6
every_loss = pytest.mark.parametrize("family", ["linear", "logistic", "poisson", "huber", "kinked"])


def objectives_of(family, n, d):
    rng = np.random.default_rng(n)
    z, y, offset = rng.normal(0, 0.7, (20, n, d)), rng.integers(0, 2, (20, n)) * 1.0, rng.normal(size=(20, n))
    return Objectives(LOSSES[family](), z, y, offset), rng.normal(size=(20, d))


@every_loss
@pytest.mark.parametrize(("n", "d"), [(1, 1), (1, 3), (1, 9), (7, 3)])
def test_derivatives_match_finite_differences(family, n, d):
    objectives, points = objectives_of(family, n, d)

    def derivative(function):
        return (
            np.stack([function(points + h) - function(points - h) for h in STEP * np.eye(d)], -1) / 2 / STEP
        )

    assert objectives.gradient(points) == pytest.approx(derivative(objectives.value), rel=1e-5, abs=1e-6)
    assert objectives.curvature(points) == pytest.approx(derivative(objectives.gradient), rel=1e-5, abs=1e-6)


@every_loss
@pytest.mark.parametrize("n", [1, 50])
def test_each_worker_reaches_its_own_minimiser(family, n):
    objectives, _ = objectives_of(family, n, 3)
    penalty = Quadratic.around(np.ones(3), 0.01 * np.eye(3))
    points, reached = objectives.minimise(penalty, np.zeros(3))
    assert reached.all()
    assert np.abs(objectives.gradient(points) + 0.01 * (points - 1)).max() < 1e-6
