"""[aggregator] The estimate from a fleet's waves: the minimum of the weighted sum of their quadratics.

With weights aᵥ from `wave_weights`, and each wave's gradient gᵥ and curvature Hᵥ at its centre cᵥ, it solves

    Σ aᵥ·(gᵥ + Hᵥ·(φ − cᵥ)) = 0

The next plan's centre is the same estimate, made steadier.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats
from fedshot.methods.wave_errors import WaveErrors
from fedshot.methods.wave_weights import WaveQuadratic, weigh
from fedshot.models.quadratic import at_least, invert
from fedshot.protocol.estimator import Wave
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, Finding, GroupScores, Solution
from fedshot.protocol.statistic import Statistic
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import Tally
from fedshot.protocol.typical import has_vague_column, intercept_direction, z_spreads

REWEIGHTINGS = 2  # the weights and the estimate depend on each other; a third pass gave no measured gain
# The longest move of the centre, as a root mean square in eta. Beyond it a quadratic says little of the loss.
LONGEST_STEP = 1.5
NARROWEST = 1e-6  # of a column's variance, over that of its declared range


class Estimate(NamedTuple):
    """So far."""

    centre: Floats
    curvature: Floats  # (d, d) of one worker
    workers: float  # each counted with its wave's weight
    move: float  # from the last centre, as a root mean square in eta


class ExpansionAtCentre(Statistic):
    """A statistic whose blocks give each worker's gradient and curvature at the plan's centre."""

    centre: Floats
    clips_honest_workers: bool  # whether its ranges are narrow on purpose
    caveats: Sequence[Finding] = ()

    @abstractmethod
    def quadratic(self, sums: Sums) -> WaveQuadratic:
        """This plan's sums, back in φ. It may write over them, so read them afresh for each call."""

    @abstractmethod
    def settings_at(self, estimate: Estimate, latest: Sequence[Wave]) -> Struct:
        """The next plan's settings. `latest` has the last wave, and any before it with the same settings."""

    def recentre(self, waves: Sequence[Wave]) -> Struct:
        quadratics = [_total_quadratic(wave) for wave in waves]
        dispersion = quadratics[-1].worker_dispersion
        weights = weigh(self.plan, quadratics, self.centre, dispersion).weights
        gradient, curvature, floor = _weighted_sum(quadratics, weights, self.centre)

        # A prior worth one worker steadies the first centres, which rest on a handful. No result has it.
        curvature = at_least(curvature, floor)
        row_moments = _row_moments(self.plan, curvature)
        prior = dispersion * row_moments
        step = np.linalg.solve(curvature + prior, gradient + prior @ self.centre)
        move = float(step @ row_moments @ step) ** 0.5
        if not self.plan.model.quadratic and move > LONGEST_STEP:
            step, move = step * (LONGEST_STEP / move), LONGEST_STEP

        workers = max(float(weights @ [quadratic.workers for quadratic in quadratics]), 1)
        latest = [wave for wave in waves if wave.estimator.informed == waves[-1].estimator.informed]
        estimate = Estimate(
            centre=self.centre - step, curvature=(curvature + prior) / workers, workers=workers, move=move
        )
        return self.settings_at(estimate, latest)

    def solve(self, waves: Sequence[Wave]) -> Solution:
        plan, quadratics = self.plan, [_statistic(wave).quadratic(wave.sums()) for wave in waves]
        point, dispersion = self.centre, quadratics[-1].worker_dispersion
        for _ in range(REWEIGHTINGS):
            weighting = weigh(plan, quadratics, point, dispersion)
            gradient, curvature, floor = _weighted_sum(quadratics, weighting.weights, point)
            inverse = invert(curvature, floor)
            point = point - inverse @ gradient
            scores = _by_group(quadratics, weighting.weights, [own.scores(point) for own in quadratics])
            if len(scores) > 2 * plan.d and inverse.any():  # the fit itself uses up d of the scores
                dispersion = max(float(np.sum((scores @ inverse) * scores)) / plan.d, 1e-100)

        weights, rows_each = weighting.weights, plan.study.mean_rows
        workers = weights * [quadratic.workers for quadratic in quadratics]
        errors = WaveErrors(plan, quadratics, weighting, point)
        curvatures = _by_group(quadratics, weights * rows_each, [own.curvatures for own in quadratics])
        return Solution(
            point=point,
            rows=workers.sum() * rows_each,
            curvature=curvature * rows_each,
            curvature_floor=floor * rows_each,
            scores=GroupScores(scores * rows_each, curvatures),
            added_noise=errors.added_noise() * rows_each**2,
            approximation=errors.approximation() * rows_each**2,
            curvature_error=errors.curvature_error() * rows_each,
            clipping=Clipping(
                share=weights @ [own.clipped for own in quadratics] / workers.sum(),
                std_error=np.linalg.norm(weights * [own.clipped_std_error for own in quadratics])
                / workers.sum(),
                expected=self.clips_honest_workers,
            ),
            caveats=self.caveats,
            wave_weights={
                wave.plan.wave: weight for wave, weight in zip(waves, weights.tolist(), strict=True)
            },
        )


def _row_moments(plan: Plan, curvature: Floats) -> Floats:
    """(d, d) E[z·zᵀ], as if the columns were independent.

    A column's range alone says little of its mean and spread, so for such a column the curvature gives them.
    """
    declared, intercept, is_vague = z_spreads(plan) ** 2, intercept_direction(plan), has_vague_column(plan)
    moments = curvature / max(float(intercept @ curvature @ intercept), 1e-100)
    measured_means = moments @ intercept
    measured_variances = np.clip(np.diag(moments) - measured_means**2, NARROWEST * declared, declared)
    declared_means = declared * intercept
    means = np.where(is_vague, measured_means, declared_means)
    variances = np.where(is_vague, measured_variances, np.maximum(declared - declared_means**2, 0))
    return np.asarray(np.diag(variances + NARROWEST * declared) + np.outer(means, means))


def _statistic(wave: Wave) -> ExpansionAtCentre:
    return cast(ExpansionAtCentre, wave.estimator.statistic)


_TOTALS: WeakKeyDictionary[Tally, WaveQuadratic] = WeakKeyDictionary()


def _total_quadratic(wave: Wave) -> WaveQuadratic:
    """Without groups. It is remembered, since every later plan asks for it again."""
    if wave.tally not in _TOTALS:
        _TOTALS[wave.tally] = _statistic(wave).quadratic(wave.sums(by_group=False))
    return _TOTALS[wave.tally]


def _weighted_sum(
    quadratics: list[WaveQuadratic], weights: Floats, point: Floats
) -> tuple[Floats, Floats, float]:
    """The gradient at the point, the curvature, and the floor under the curvature."""
    gradient = weights @ [own.gradient + own.curvature @ (point - own.centre) for own in quadratics]
    curvature = np.tensordot(weights, [own.curvature for own in quadratics], 1)
    return gradient, curvature, float(np.linalg.norm(weights * [own.curvature_floor for own in quadratics]))


def _by_group(quadratics: list[WaveQuadratic], weights: Floats, values: list[Floats]) -> Floats:
    """The weighted sum over waves, for each group that has a worker in any."""
    groups = np.flatnonzero(np.bincount(np.concatenate([quadratic.groups for quadratic in quadratics])))
    total = np.zeros((len(groups), *values[0].shape[1:]))
    for quadratic, weight, own in zip(quadratics, weights, values, strict=True):
        total[np.searchsorted(groups, quadratic.groups)] += weight * own
    return total
