"""The aggregator's side of a fleet's waves: Newton steps on the weighted sum of the waves' quadratics.

A wave whose centre was far from the answer describes the loss there badly, and leaving a wave out costs its
share of the data. Each gets the weight that balances the two.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats, Ints
from fedshot.inference.diagnosis import check_curvature, check_excess, check_separation
from fedshot.inference.uncertainty import at_least, distance, invert, sandwich
from fedshot.methods import build_estimator
from fedshot.methods.forms.schedule import Scheduled, describe
from fedshot.protocol.estimator import Estimate, Wave
from fedshot.protocol.tally import MAX_GROUPS, Tally
from fedshot.protocol.typical import level_direction, term_steps, z_spreads
from fedshot.results.result import Finding

LONGEST_STEP = 1.5  # root mean square move in eta
PRIOR_PRECISION = 1.0  # of a standardised coefficient; steadies the first centres, and no result
ROUGH = 0.25  # standard errors from the pooled fit; centres so far off also distort the curvature
DISTORTED = 0.1  # relative error of the curvature, and so of standard errors
TINY = 1e-300


@dataclass(frozen=True)
class Sums:
    """One wave's sums by group, in φ. A worker with the study's `mean_rows` has weight 1."""

    centre: Floats
    groups: Ints
    workers: float
    gradients: Floats  # (groups, d) at the centre, with the ridge penalty
    curvatures: Floats  # (groups, d, d)
    clipped: float  # workers
    rounding: Floats  # (d, d) covariance that rounding adds to the summed gradient
    curvature_noise: float  # variance of one worker's entry, relative to the curvature
    curvature_bias: float  # relative too
    floor: float  # a summed curvature below this may be noise alone

    def scores(self, point: Floats) -> Floats:
        return np.asarray(self.gradients + self.curvatures @ (point - self.centre))


class NewtonWaves(Scheduled):
    name = "waves"
    boxed = False
    centre: Floats
    dispersion: float  # variance of a worker's gradient entry, where its curvature is the identity

    @abstractmethod
    def read(self, tally: Tally) -> Sums: ...

    @abstractmethod
    def settings_at(self, centre: Floats, curvature: Floats, workers: float, waves: Sequence[Wave]) -> Struct:
        """The next plan's settings, given one worker's mean curvature and the weighted count of workers."""

    def recentre(self, waves: Sequence[Wave]) -> Struct:
        parts = [_read_total(wave) for wave in waves if wave.tally.workers]
        weights = self._weigh(parts, self.centre, self.dispersion)[0]
        gradient, curvature, floor = _total(parts, weights, self.centre)
        spreads = z_spreads(self.plan)
        prior = PRIOR_PRECISION * self.dispersion * spreads**2
        curvature = at_least(curvature, floor) + np.diag(prior)
        step = np.linalg.solve(curvature, gradient + prior * self.centre)
        if not self.plan.frame.loss.quadratic:
            step /= max(1, np.linalg.norm(step * spreads) / LONGEST_STEP)
        workers = max(float(weights @ [part.workers for part in parts]), 1)
        return self.settings_at(self.centre - step, curvature / workers, workers, waves)

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        waves = [wave for wave in waves if wave.tally.workers]
        parts = [_form(wave).read(wave.tally) for wave in waves]
        frame, counts = self.plan.frame, np.array([part.workers for part in parts])
        present = np.unique(np.concatenate([part.groups for part in parts]))
        point, dispersion = self.centre, self.dispersion
        for _ in range(3):  # the weights and the point depend on each other
            weights, noises, biases = self._weigh(parts, point, dispersion)
            gradient, curvature, floor = _total(parts, weights, point)
            inverse = invert(curvature, floor)
            point = point - inverse @ gradient
            scores = _by_group(parts, weights, [part.scores(point) for part in parts])[present]
            if len(present) > 2 * frame.d:
                dispersion = max(float(np.sum((scores @ inverse) * scores)) / frame.d, TINY)
        curvatures = _by_group(parts, weights, [part.curvatures for part in parts])[present]
        # Where noise hides every direction, the sandwich would give standard errors of zero.
        uncertainty = sandwich(scores, curvatures, inverse) if inverse.any() else None

        meat = scores.T @ scores if len(present) > 4 * frame.d else None
        findings = self.diagnose(curvature, floor, meat, weights @ counts)
        weight_of = {wave.plan.wave: weight for wave, weight in zip(waves, weights.tolist(), strict=True)}
        details = {"form": self.plan.settings["form"], "waves": describe(waves, weight_of)}
        if uncertainty is not None and not findings:
            rounding = (
                inverse @ sum(a**2 * part.rounding for a, part in zip(weights, parts, strict=True)) @ inverse
            )
            coarse = distance(frame.basis, rounding, uncertainty.covariance - rounding)
            shares = counts / counts.sum()
            # A small wave may hold the only rows that inform a term, so its loss is judged by curvature.
            left_out = np.sum(inverse * _total(parts, (1 - weights) ** 2, point)[1]) / frame.d
            random = max(left_out, 0) + shares @ (weights**2 * noises) / (shares @ weights) ** 2
            missed = float(np.sqrt(random + (counts @ (weights * biases)) ** 2 / counts.sum()))
            details["excess"] = float(np.hypot(coarse, missed))
            findings += check_excess(coarse, missed, "too few workers came in the early waves")
            centre = np.average([part.centre for part in parts], axis=0, weights=weights * counts)
            rough = missed > ROUGH or self._curvature_error(point - centre) > DISTORTED
            uncertainty = replace(uncertainty, approximate=rough and not self.plan.study.epsilon)
        clipped = float(weights @ [part.clipped for part in parts])
        findings += self.remarks(clipped)
        return Estimate(point, uncertainty, clipped / float(weights @ counts), findings, details)

    def diagnose(self, curvature: Floats, floor: float, meat: Floats | None, workers: float) -> list[Finding]:
        findings = check_curvature(self.plan, curvature, floor)
        if meat is None:
            return findings
        meat = meat * self.plan.study.mean_rows  # the sums here are of means over that many rows
        return check_separation(self.plan, curvature / workers, meat / workers, floor / workers) + findings

    @abstractmethod
    def remarks(self, clipped: float) -> list[Finding]:
        """What to say of this many clipped signals."""

    def _curvature_error(self, move: Floats) -> float:
        """Curvature is measured at the centres. A move changes it by about the largest change in eta."""
        if self.plan.frame.loss.scaled:
            return 0.0
        return float(np.abs(self.plan.frame.basis @ move * term_steps(self.plan)).max())

    def _weigh(self, parts: list[Sums], point: Floats, dispersion: float) -> tuple[Floats, Floats, Floats]:
        """Each wave's weight, with the variance and the bias that its distance from `point` adds to a
        worker's gradient. Those two are relative to the gradient's own variance and spread.
        """
        frame = self.plan.frame
        counts = np.array([part.workers for part in parts])
        own = np.array([part.curvatures.sum(axis=0) / part.workers for part in parts])
        late = counts**2 / (counts**2).sum()
        typical = np.tensordot(late, own, 1)
        moves = point - np.array([part.centre for part in parts])
        # A wave's own curvature can be too small to show the move, so it is measured both ways.
        squares = np.maximum(
            np.einsum("wi,wij,wj->w", moves, own, moves), np.abs((moves @ typical * moves).sum(axis=1))
        )
        errors = [p.curvature_noise + p.workers * p.curvature_bias**2 / frame.d for p in parts]
        noises = squares * errors / dispersion

        # The third derivative is about half the curvature over a move in eta of 1, or of two residuals.
        biases = np.zeros(len(parts))
        if not frame.loss.quadratic:
            level = level_direction(self.plan)
            weight = max(abs(level @ typical @ level), 1e-12)
            residual = min((dispersion * self.plan.study.mean_rows) ** 0.5, frame.loss.threshold)
            span = 2 * residual if frame.loss.scaled else 1.0
            biases = squares / (4 * span * (weight * dispersion) ** 0.5) * min(1, 3 / frame.d) ** 0.5
        # A bias is shared by all workers of a wave, and partly by the next wave.
        weights = 1 / (1 + noises + 2 * counts * biases**2)
        return weights / max(weights.max(), TINY), noises, biases


def _form(wave: Wave) -> NewtonWaves:
    if "form" not in wave.memo:
        wave.memo["form"] = build_estimator(wave.plan)
    return cast(NewtonWaves, wave.memo["form"])


def _read_total(wave: Wave) -> Sums:
    if "total" not in wave.memo:
        wave.memo["total"] = _form(wave).read(wave.tally.without_groups())
    return cast(Sums, wave.memo["total"])


def _total(parts: list[Sums], weights: Floats, point: Floats) -> tuple[Floats, Floats, float]:
    """The weighted gradient at a point, the curvature, and the floor under it."""
    gradient = weights @ np.array([part.scores(point).sum(axis=0) for part in parts])
    curvature = np.tensordot(weights, [part.curvatures.sum(axis=0) for part in parts], 1)
    return gradient, curvature, float(np.linalg.norm(weights * [part.floor for part in parts]))


def _by_group(parts: list[Sums], weights: Floats, values: list[Floats]) -> Floats:
    total = np.zeros((MAX_GROUPS, *values[0].shape[1:]))
    for part, weight, own in zip(parts, weights, values, strict=True):
        total[part.groups] += weight * own
    return total
