"""How much each wave of a fleet counts in the estimate.

A wave's workers measured their gradient and curvature at the wave's centre. The aggregator needs their
gradient at the answer, and extrapolates: gradient + curvature·move, where move = answer − centre. Early
centres are far from the answer, so early waves extrapolate badly. But leaving a wave out loses its share of
the data.

Take a worker's own sampling error as the unit. Extrapolation adds two errors to its gradient, and both grow
with the move:

    variance   from noise in the curvature; it is independent between workers
    bias       from the third derivative of the loss; all N workers of the wave share it

With weight a, the wave's part of the gradient differs from the pooled fit's by (1 − a) times its sampling
error and a times the error of extrapolation. For each worker, that has the mean square

    (1 − a)² + a²·(variance + N·bias²),    which is least at    a = 1 / (1 + variance + N·bias²)

So a wave near the answer counts in full, and a large wave far from it hardly at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.methods.truncation import truncation_bias
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import intercept_direction

# Of the third derivative to the second. A fleet's workers smooth or down-weight the rows whose loss is
# steepest, so the full ratio overstates the bias, and flags counts that arrive sorted
# (tests/methods/test_waves.py).
LARGEST_RATIO = 0.5


@dataclass(frozen=True, kw_only=True)
class WaveQuadratic:
    """One wave's penalised loss around its centre, in φ. A worker with `mean_rows` rows has weight 1."""

    centre: Floats
    workers: float
    groups: Ints
    gradients: Floats  # (groups, d)
    curvatures: Floats  # (groups, d, d)

    # The variance of an entry of one worker's gradient, in coordinates where its curvature is the identity.
    # This is the value that the wave's plan expected.
    dispersion: float
    gradient_noise: Floats  # (d, d) the covariance that the uplink added to the summed gradient
    curvature_variance: float  # of an entry of one worker's curvature, in those same coordinates
    curvature_excess: float = 0.0  # the share by which damping may have overstated the curvature
    curvature_floor: float  # an eigenvalue of the summed curvature up to this may be noise alone
    clipped: float  # workers
    clipped_std_error: float = 0.0

    @cached_property
    def curvature(self) -> Floats:
        return np.asarray(self.curvatures.sum(axis=0))

    @cached_property
    def gradient(self) -> Floats:
        return np.asarray(self.gradients.sum(axis=0))

    def scores(self, point: Floats) -> Floats:
        """(groups, d) each group's gradient, extrapolated to the point."""
        return np.asarray(self.gradients + self.curvatures @ (point - self.centre))


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """(waves,) each. The errors are those of the text above."""

    weights: Floats  # the largest is 1
    variances: Floats
    biases: Floats


def weigh(plan: Plan, waves: Sequence[WaveQuadratic], answer: Floats, dispersion: float) -> Weighting:
    workers = np.array([wave.workers for wave in waves])
    own_curvatures = np.array([wave.curvature for wave in waves]) / workers[:, None, None]
    # The largest waves came last, from the best centres, so they count more than their share here.
    curvature = np.tensordot(workers**2 / (workers**2).sum(), own_curvatures, 1)

    # Each move's squared length, moveᵀ·curvature·move. At a far centre the curvature can be too faint to show
    # the move, so it is measured with the fleet's curvature too.
    moves = answer - np.array([wave.centre for wave in waves])
    squared_moves = np.maximum(
        np.einsum("wi,wij,wj->w", moves, own_curvatures, moves),
        np.abs((moves @ curvature * moves).sum(axis=1)),
    )

    # An overstated curvature errs along the move, and so in 1 of d directions, but at all N workers alike.
    curvature_errors = [w.curvature_variance + w.workers * w.curvature_excess**2 / plan.d for w in waves]
    variances = squared_moves * curvature_errors / dispersion

    intercept = intercept_direction(plan)
    row_curvature = max(abs(intercept @ curvature @ intercept), 1e-12)  # in eta
    biases = np.asarray(
        truncation_bias(
            plan,
            degree=2,
            third_derivative_ratio=min(plan.model.third_derivative_ratio, LARGEST_RATIO),
            rows=plan.study.mean_rows,
            mean_square_move=squared_moves / row_curvature,
            row_curvature=row_curvature,
            slope_variance=row_curvature * dispersion * plan.study.mean_rows,
        )
    )
    weights = 1 / (1 + variances + workers * biases**2)
    return Weighting(weights=weights / max(weights.max(), 1e-300), variances=variances, biases=biases)


def distance_from_pooled(
    waves: Sequence[WaveQuadratic], weighting: Weighting, inverse_curvature: Floats
) -> float:
    """The root of the mean square above, over all waves: the expected distance in standard errors."""
    weights, workers = weighting.weights, np.array([wave.workers for wave in waves])
    shares = workers / workers.sum()
    # A small wave may hold the only rows that inform a term, so what is left out is measured by its
    # curvature.
    left_out = np.tensordot((1 - weights) ** 2, [wave.curvature for wave in waves], 1)
    left_out_share = max(np.sum(inverse_curvature * left_out) / len(left_out), 0)
    variance = shares @ (weights**2 * weighting.variances) / (shares @ weights) ** 2
    squared_bias = workers.sum() * (shares @ (weights * weighting.biases)) ** 2
    return float(np.sqrt(left_out_share + variance + squared_bias))
