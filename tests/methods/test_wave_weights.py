"""What unequal weights cost, against a direct simulation."""

import numpy as np
import pytest

from fedshot.methods.wave_errors import WaveErrors
from fedshot.methods.wave_weights import WaveQuadratic, Weighting
from made_up import made_up_plan


def wave_of(workers):
    """For a mean: each worker's curvature is 1, and so is the variance of its gradient."""
    return WaveQuadratic(
        centre=np.zeros(1),
        workers=workers,
        groups=np.zeros(1, int),
        gradients=np.full((1, 1), workers**0.5),
        curvatures=np.full((1, 1, 1), workers),
        worker_dispersion=1.0,
        gradient_noise=np.zeros((1, 1)),
        curvature_variance=0.0,
        curvature_floor=0.0,
        clipped=0.0,
    )


@pytest.mark.parametrize(
    ("workers", "weights"),
    [([5, 10_000], [1, 0.5]), ([300, 700], [0, 1]), ([100, 200, 700], [0.1, 0.6, 1])],
)
def test_the_added_noise_is_that_of_a_weighted_mean(workers, weights):
    workers, weights = np.array(workers, float), np.array(weights, float)
    sums = np.random.default_rng(0).normal(size=(20_000, len(workers))) * workers**0.5
    gaps = sums @ weights / (workers @ weights) - sums.sum(axis=1) / workers.sum()

    exact = Weighting(weights=weights, unrelated=0 * weights, worker_errors=0 * weights)
    plan = made_up_plan("linear", 1000, d=1)
    noise = WaveErrors(plan, list(map(wave_of, workers)), exact, np.zeros(1)).added_noise()
    assert noise[0, 0] ** 0.5 / (workers @ weights) == pytest.approx(gaps.std(), rel=0.03)
