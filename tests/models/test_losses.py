"""Every family's derivatives against finite differences, and what it declares against what it does."""

import numpy as np
import pytest

import fedshot.simulation  # noqa: F401  registers the kinked loss
from fedshot.errors import InputError
from fedshot.models import FAMILIES, Loss
from fedshot.models.newton import minimise
from fedshot.models.quadratic import Quadratic
from fedshot.models.rows import Batch

STEP = 1e-6
every_family = pytest.mark.parametrize("family", list(FAMILIES))


def objective_of(family, n, d):
    rng = np.random.default_rng(n)
    z, y, offset = rng.normal(0, 0.7, (20, n, d)), rng.integers(0, 2, (20, n)) * 1.0, rng.normal(size=(20, n))
    return FAMILIES[family]().objective(Batch(z, {"response": y, "offset": offset})), rng.normal(size=(20, d))


@every_family
@pytest.mark.parametrize(("n", "d"), [(1, 1), (1, 3), (1, 9), (7, 3)])
def test_derivatives_match_finite_differences(family, n, d):
    objective, points = objective_of(family, n, d)

    def derivative(function):
        differences = [function(points + h) - function(points - h) for h in STEP * np.eye(d)]
        return pytest.approx(np.stack(differences, -1) / 2 / STEP, rel=1e-5, abs=1e-6)

    at_points = objective.derivatives(points)
    assert at_points.gradient == derivative(lambda points: objective.derivatives(points).value)
    assert at_points.curvature == derivative(objective.gradient)


@every_family
@pytest.mark.parametrize("n", [1, 7])
def test_every_view_of_an_objective_agrees(family, n):
    objective, points = objective_of(family, n, 3)
    basis, at_points = np.triu(np.ones((3, 3))), objective.derivatives(points)
    expansion = objective.expand(points, basis)
    factor = expansion.curvature_factor(weight=1 / n)
    assert expansion.gradient / n == pytest.approx(at_points.gradient @ basis)
    assert expansion.scores.sum(axis=1) == pytest.approx(expansion.gradient)
    assert factor.mT @ factor == pytest.approx(basis.T @ at_points.curvature @ basis)
    assert objective.gradients_at(points)[:, 5] == pytest.approx(objective.gradient(points[5]))


@every_family
def test_what_a_loss_declares_is_true(family):
    loss = FAMILIES[family]()
    eta, y = (grid.ravel() for grid in np.meshgrid(np.linspace(-6, 6, 49), [0.0, 1.0]))
    assert np.abs(loss.slope(eta, y)).max() <= (loss.largest_slope or np.inf)
    assert loss.curvature(eta, y).max() <= (loss.largest_curvature or np.inf)
    assert loss.quadratic == (np.ptp(loss.curvature(eta, y)) == 0)
    assert loss.slope(eta, loss.mean(eta)) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson", "huber"])
def test_the_default_mean_and_the_link_agree_with_the_stated_mean(family):
    loss, eta = FAMILIES[family](), np.linspace(-6, 6, 25)
    assert Loss.mean(loss, eta) == pytest.approx(loss.mean(eta))
    assert [loss.link(mean) for mean in loss.mean(eta)] == pytest.approx(eta, abs=1e-9)


def test_a_loss_whose_mean_cannot_be_derived_says_so():
    class Exponential(Loss):
        value = slope = curvature = staticmethod(lambda eta, y: np.exp(eta) * (1 + y**2))

    with pytest.raises(InputError, match="give it a `mean`"):
        Exponential().mean(np.zeros(3))


@every_family
@pytest.mark.parametrize("n", [1, 50])
def test_each_worker_reaches_its_own_minimiser(family, n):
    objective, _ = objective_of(family, n, 3)
    points, converged = minimise(objective, Quadratic.around(np.ones(3), 0.01 * np.eye(3)), np.zeros((20, 3)))
    assert converged.all()
    assert np.abs(objective.gradient(points) + 0.01 * (points - 1)).max() < 1e-6
