"""[aggregator] How far a fleet's estimate may lie from the pooled fit, by what its waves measured.

`wave_weights` names the errors, and needs only their rough sizes. Here each is a matrix, since the verdict is
on every coefficient, and that of a rare level or a long-tailed column is often far worse than the mean.
Below, t is a row's move in eta from its wave's centre to the answer, and w is its curvature.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats
from fedshot.methods.truncation import moved_in_columns
from fedshot.methods.wave_weights import WaveQuadratic, Weighting
from fedshot.models.quadratic import at_least, invert
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import intercept_direction

SLIGHT_ERROR = 0.05  # of extrapolating, as a share of a worker's sampling variance


class WaveErrors:
    """The methods give (d, d) fields of a `Solution`, for the weighted sum of the waves' quadratics."""

    def __init__(
        self, plan: Plan, waves: Sequence[WaveQuadratic], weighting: Weighting, point: Floats
    ) -> None:
        self.plan, self.waves, self.weighting, self.point = plan, waves, weighting, point
        self.weights, self.workers = weighting.weights, np.array([wave.workers for wave in waves])
        self.intercept = intercept_direction(plan)
        self.curvature = at_least(np.tensordot(self.weights, [wave.curvature for wave in waves], 1), 0)
        self.worker_curvature = self.curvature / (self.weights @ self.workers)
        self.row_curvature = max(float(self.intercept @ self.worker_curvature @ self.intercept), 1e-100)

        # The pooled fit's meat, for one worker, is taken mostly from the waves that extrapolate best.
        self.scatters = [scores.T @ scores for scores in (wave.scores(point) for wave in waves)]
        trust = 1 / (weighting.worker_errors + SLIGHT_ERROR) ** 2
        self.worker_meat = np.tensordot(trust, self.scatters, 1) / (trust @ self.workers)

    def added_noise(self) -> Floats:
        mean_weight = np.average(self.weights, weights=self.workers)
        dispersion = (invert(self.worker_curvature) * self.worker_meat).sum() / self.plan.d
        noise = np.zeros_like(self.curvature)
        for place, (wave, weight) in enumerate(zip(self.waves, self.weights, strict=True)):
            scatter, usual = self.scatters[place], wave.workers * self.worker_meat
            errors, unrelated = self.weighting.worker_errors[place], self.weighting.unrelated[place]
            # What unequal weights cost. A wave that was centred near the answer shows its own outliers, which
            # may be why it has little weight. Any other is taken to be like the rest.
            move = self.point - wave.centre
            is_near = errors < 1 or move @ self.worker_curvature @ move < dispersion
            noise += (weight - mean_weight) ** 2 * (scatter if is_near else usual)
            noise += weight**2 * (wave.gradient_noise + unrelated * usual)
            if errors > SLIGHT_ERROR:  # any scatter beyond the usual may then be the method's own
                noise += weight**2 * at_least(scatter - (1 + unrelated) * usual, 0)
        return noise

    def approximation(self) -> Floats:
        """A row misses its slope by ratio·w·t²/2. By Cauchy-Schwarz, the sum of that times z·v is at most
        ratio/2·√(Σ w·t² · Σ w·t²·(z·v)²).
        """
        if self.plan.model.quadratic:
            return np.zeros_like(self.curvature)
        actual = self.weights * [wave.square_move(self.point) for wave in self._steadied]
        expected = self.weights * [wave.expected_square_move for wave in self.waves]
        squares, all_moved = np.maximum(actual, expected), self._moved.sum(axis=0)
        # Workers allowed for the moves that their plans expected. Only the rest has one sign in all waves.
        shared = (actual.sum() - expected.sum()) ** 2 / max(squares.sum(), 1e-100) * all_moved
        bound = (self._ratio / 2) ** 2 * (shared + np.tensordot(squares, self._moved, 1))
        # A row that crosses a kink misses its slope by up to its whole move.
        return at_least(bound if self.plan.model.smooth else bound + all_moved, 0)

    def curvature_error(self) -> Floats:
        if self.plan.model.quadratic:
            return np.zeros_like(self.curvature)
        error = 2 * self._ratio**2 * at_least(self._moved.sum(axis=0), 0)
        if self.plan.model.smooth or self.plan.study.epsilon:
            return error
        # A row that crosses a kink takes all its curvature away, which matters as much as its leverage.
        inverse = invert(self.curvature)
        by_leverage = [(wave.curvatures @ inverse @ wave.curvatures).sum(axis=0) for wave in self.waves]
        return np.asarray(error + np.tensordot(self.weights**2, by_leverage, 1))

    @cached_property
    def _ratio(self) -> float:
        """Of the loss's third derivative to its second."""
        slope_variance = self.intercept @ self.worker_meat @ self.intercept * self.plan.study.mean_rows
        length = self.plan.model.bend_length(
            residual_spread=float(slope_variance / self.row_curvature) ** 0.5
        )
        return self.plan.model.third_derivative_ratio(self.row_curvature) / max(length, 1e-100)

    @cached_property
    def _steadied(self) -> Sequence[WaveQuadratic]:
        """Privacy noise swamps the curvature of a group or a small wave, so the fleet's stands in."""
        if not self.plan.study.epsilon:
            return self.waves
        return [replace(wave, curvatures=wave.workers * self.worker_curvature[None]) for wave in self.waves]

    @cached_property
    def _moved(self) -> Floats:
        """(waves, d, d) Σ w·t²·z·zᵀ, times the wave's weight."""
        return np.asarray(self.weights[:, None, None] * [self._moved_in(wave) for wave in self._steadied])

    def _moved_in(self, wave: WaveQuadratic) -> Floats:
        """A small wave has about one worker in each group, so its groups show which rows have moved. In a
        large one that is averaged away, and the columns show it.
        """
        move, weights = self.point - wave.centre, wave.curvatures @ self.intercept @ self.intercept
        # Rounding or a sketch can leave a weight near zero, or below it.
        total = max(weights.sum(), 0.01 * wave.workers * self.row_curvature)
        mean_squares = np.maximum(wave.curvatures @ move @ move, 0) / np.maximum(
            weights, total / len(weights) / 2
        )
        # Allowing for a move that did not come is as much an error as the move would have been.
        mean_squares += max(wave.expected_square_move - wave.square_move(self.point), 0) / total
        usual = self.worker_curvature[None]
        by_column = wave.workers * moved_in_columns(self.plan, usual, usual @ move)
        return np.asarray(np.tensordot(mean_squares, wave.curvatures, 1) + by_column)
