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
from fedshot.methods.wave_weights import WaveQuadratic, distance_from_pooled, weigh
from fedshot.models.quadratic import at_least, invert
from fedshot.protocol.estimator import Wave
from fedshot.protocol.solution import Clipping, Finding, GroupScores, Solution
from fedshot.protocol.statistic import Statistic
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import Tally
from fedshot.protocol.typical import term_steps, z_spreads

REWEIGHTINGS = 2  # the weights and the estimate depend on each other; a third pass gave no measured gain
# The longest move of the centre, as a root mean square in eta. Beyond it a quadratic says little of the loss.
LONGEST_STEP = 1.5
# Curvature is measured at the centres, and not at the estimate. Past either of these limits, standard errors
# are called approximate. tests/methods/test_real_tables.py checks that no run that is 15% off escapes both.
ROUGH_DISTANCE = 0.25  # standard errors, from the pooled fit
ROUGH_MOVE = 0.1  # in eta, from the mean centre


class Estimate(NamedTuple):
    """So far."""

    centre: Floats
    curvature: Floats  # (d, d) of one worker
    workers: float  # each counted with its wave's weight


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
        dispersion, spreads = quadratics[-1].worker_dispersion, z_spreads(self.plan)
        weights = weigh(self.plan, quadratics, self.centre, dispersion).weights
        gradient, curvature, floor = _weighted_sum(quadratics, weights, self.centre)

        # A prior worth one worker steadies the first centres, which rest on a handful. No result has it.
        prior = dispersion * spreads**2
        curvature = at_least(curvature, floor) + np.diag(prior)
        step = np.linalg.solve(curvature, gradient + prior * self.centre)
        if not self.plan.model.quadratic:
            step /= max(1, np.linalg.norm(step * spreads) / LONGEST_STEP)

        workers = max(float(weights @ [quadratic.workers for quadratic in quadratics]), 1)
        latest = [wave for wave in waves if wave.estimator.informed == waves[-1].estimator.informed]
        return self.settings_at(Estimate(self.centre - step, curvature / workers, workers), latest)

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
        distance = distance_from_pooled(quadratics, weighting, inverse)
        mean_centre = np.average([quadratic.centre for quadratic in quadratics], axis=0, weights=workers)
        curvatures = _by_group(quadratics, weights * rows_each, [own.curvatures for own in quadratics])
        return Solution(
            point=point,
            rows=workers.sum() * rows_each,
            curvature=curvature * rows_each,
            curvature_floor=floor * rows_each,
            scores=GroupScores(scores * rows_each, curvatures),
            added_noise=np.tensordot(
                (weights * rows_each) ** 2, [own.gradient_noise for own in quadratics], 1
            ),
            approximation_error=distance,
            rough_errors=distance > ROUGH_DISTANCE
            or self._change_in_curvature(point - mean_centre) > ROUGH_MOVE,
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

    def _change_in_curvature(self, move: Floats) -> float:
        """Under a log or logit link, a relative change of up to the largest change in eta along a term."""
        if self.plan.model.scaled:
            return 0.0
        return float(np.abs(self.plan.coordinates.basis @ move * term_steps(self.plan)).max())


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
