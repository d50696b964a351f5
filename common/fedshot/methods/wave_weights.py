"""How much each wave of a fleet counts in the estimate.

A wave's workers measured their gradient and curvature at the wave's centre. The aggregator needs their
gradient at the answer, and extrapolates: gradient + curvature·move, where move = answer − centre. Early
centres are far from the answer, so early waves extrapolate badly. But leaving a wave out loses its share of
the data.

Take a worker's own sampling error as the unit. Extrapolation adds three errors to its gradient. All grow with
M = moveᵀ·curvature·move / dispersion, the move's squared length in those same units:

    noise² = M·(variance of an entry of the curvature)
        It comes from the uplink's rounding and sketching, and is independent between workers.
    damping² = M·(share by which the curvature is overstated)² / d
        Huber's curvature is raised on purpose. That errs only along the move, which is 1 of d directions,
        and alike for all N workers of the wave.
    truncation, which is proportional to M
        It is the loss's third derivative (see `truncation`), and is shared by those workers too.

With weight a, the wave's part of the gradient differs from the pooled fit's by (1 − a) times its sampling
error, and a times these errors. A shared error adds up N-fold where an independent one adds up √N-fold. So
for each worker the mean square is

    (1 − a)² + a²·(noise² + N·damping² + N·truncation²)

and that is least at a = 1 / (1 + noise² + N·damping² + N·truncation²). A wave near the answer counts in full,
and a large wave far from it hardly at all. Only ratios of weights affect the estimate, so they are scaled
until the largest is 1.

This weighs each wave by itself, which is a simplification, since truncation has one sign in all waves.
`wave_errors` does add it up across them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.methods.truncation import truncation_bias
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import intercept_direction

# `truncation_bias` is that of Taylor's expansion. For a move of the size that their plan expected, a fleet's
# workers smooth away all but this share. With a larger one, early waves count too little, and the real tables
# end further from their pooled fits (tests/methods/test_real_tables.py).
USUAL_TRUNCATION = 0.35


@dataclass(frozen=True, kw_only=True)
class WaveQuadratic:
    """One wave's penalised loss around its centre, in φ. A worker with `mean_rows` rows has weight 1."""

    centre: Floats
    workers: float
    groups: Ints
    gradients: Floats  # (groups, d)
    curvatures: Floats  # (groups, d, d)

    # The variance of an entry of one worker's gradient, in coordinates where its curvature is the identity,
    # as the wave's plan expected it.
    worker_dispersion: float
    gradient_noise: Floats  # (d, d) the covariance that the uplink added to the summed gradient
    curvature_variance: float  # of an entry of one worker's curvature, in those same coordinates
    curvature_excess: float = 0.0  # the share by which damping may have overstated the curvature
    expected_square_move: float = 0.0  # moveᵀ·curvature·move, as far as the workers allowed for it
    curvature_floor: float  # an eigenvalue of the summed curvature up to this may be noise alone
    clipped: float  # workers
    clipped_std_error: float = 0.0

    @cached_property
    def curvature(self) -> Floats:
        return np.asarray(self.curvatures.sum(axis=0))

    @cached_property
    def gradient(self) -> Floats:
        return np.asarray(self.gradients.sum(axis=0))

    def square_move(self, point: Floats) -> float:
        return max(float((point - self.centre) @ self.curvature @ (point - self.centre)), 0)

    def scores(self, point: Floats) -> Floats:
        """(groups, d) each group's gradient, extrapolated to the point."""
        return np.asarray(self.gradients + self.curvatures @ (point - self.centre))


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """(waves,) each. The errors are those of the text above."""

    weights: Floats  # the largest is 1
    unrelated: Floats  # noise² + N·damping², which is unrelated from one wave to the next
    worker_errors: Floats  # noise² + damping² + truncation², of one worker


def weigh(plan: Plan, waves: Sequence[WaveQuadratic], answer: Floats, worker_dispersion: float) -> Weighting:
    """`worker_dispersion` is the best estimate for the whole fleet, where a wave has only its plan's."""
    workers = np.array([wave.workers for wave in waves])
    own_curvatures = np.array([wave.curvature for wave in waves]) / workers[:, None, None]
    # The largest waves came last, from the best centres. Weighting by N² favours them, with no hard cut.
    curvature = np.tensordot(workers**2 / (workers**2).sum(), own_curvatures, 1)

    # Each move's squared length, moveᵀ·curvature·move. At a far centre the curvature can be too faint to show
    # the move, so it is measured with the fleet's curvature too.
    moves = answer - np.array([wave.centre for wave in waves])
    squared_moves = np.maximum(
        np.einsum("wi,wij,wj->w", moves, own_curvatures, moves),
        np.abs((moves @ curvature * moves).sum(axis=1)),
    )

    scaled_moves = squared_moves / worker_dispersion  # M
    noise_squared = scaled_moves * [wave.curvature_variance for wave in waves]
    damping_squared = scaled_moves * [wave.curvature_excess**2 / plan.d for wave in waves]

    # Truncation is worked out for one row, in eta. A dispersion is a slope's variance over its curvature, and
    # a worker's mean of n slopes has 1/n of a row's variance.
    intercept, expected_moves = (
        intercept_direction(plan),
        [wave.expected_square_move for wave in waves] / workers,
    )
    row_curvature = max(abs(intercept @ curvature @ intercept), 1e-12)
    row_dispersion = worker_dispersion * plan.study.mean_rows
    unexpected_moves = np.maximum(squared_moves - 2 * expected_moves, 0)
    missed_moves = np.maximum(USUAL_TRUNCATION * np.maximum(squared_moves, expected_moves), unexpected_moves)
    truncation = np.asarray(
        truncation_bias(
            plan,
            degree=2,
            rows=plan.study.mean_rows,
            mean_square_move=missed_moves / row_curvature,
            row_curvature=row_curvature,
            slope_variance=row_curvature * row_dispersion,
        )
    )
    unrelated = noise_squared + workers * damping_squared
    weights = 1 / (1 + unrelated + workers * truncation**2)
    return Weighting(
        weights=weights / max(weights.max(), 1e-300),
        unrelated=unrelated,
        worker_errors=noise_squared + damping_squared + truncation**2,
    )
