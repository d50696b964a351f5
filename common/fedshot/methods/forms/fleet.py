"""A fleet's signal in waves: its gradient at the plan's centre, and a factor of its curvature there."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats, Ints
from fedshot.inference.uncertainty import group_count
from fedshot.methods.forms import FLEET_BITS
from fedshot.methods.forms.factors import FactorChannel, factor_entries, triangular_factor
from fedshot.methods.forms.newton import NewtonWaves, Sums
from fedshot.methods.forms.row_count import RowCount
from fedshot.methods.forms.schedule import latest_signals, next_admit
from fedshot.methods.forms.smoothing import fit_slope
from fedshot.models.objective import Objectives
from fedshot.protocol.bits import Layout
from fedshot.protocol.estimator import Wave, require_bits, with_settings
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally
from fedshot.protocol.typical import typical_curvature, z_spreads
from fedshot.results.result import Finding
from fedshot.study import Positive
from fedshot.uplinks import Quantiser

FACTOR_ENTRY = 6  # bits below which a shorter factor serves better than a coarser one
GRADIENT_ENTRY, FINE_ENTRY = 8, 16
LARGEST_GRADIENT, LARGEST_FACTOR = 1e5, 4e3  # in typical ones; a gross error in a real table comes near
# Where workers may be faulty: the most that one signal can say, in typical gradients and factors.
GUARDED_GRADIENT, GUARDED_FACTOR = 12.0, 6.0
WEAKEST = 1e-4  # a direction is whitened as if it had at least this share of the strongest curvature


class Settings(Struct, frozen=True, tag_field="form", tag="fleet", forbid_unknown_fields=True):
    centre: list[float]
    whitening: list[list[float]]  # makes a typical worker's curvature the identity
    spread: Positive  # of a whitened gradient's entries
    gradient: Quantiser
    rank: int
    factor: Quantiser
    caution: Annotated[float, Meta(ge=0, le=1)] = 0.0  # share of the loss's `safe_curvature` in the factor
    doubt: Annotated[float, Meta(ge=0)] = 0.0  # variance of the whitened centre, about the final answer
    informed: int = 0


class FleetWaves(NewtonWaves):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        if settings.gradient.entries != plan.frame.d:
            raise ValueError("the gradient's quantiser needs one entry for each coefficient")
        self.centre, self.whitening = plan.vector(settings.centre), plan.matrix(settings.whitening)
        self.informed, self.dispersion = settings.informed, settings.spread**2
        self.count = RowCount.for_ridge(plan.study)
        self.factor = FactorChannel(settings.factor, settings.rank, plan.frame.d)
        self.layout = Layout([self.count.size, *settings.gradient.sizes, *settings.factor.sizes])

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        d = draft.frame.d
        entries = d + factor_entries(min(d, draft.study.max_rows or d), d)
        return min(FLEET_BITS * d, FINE_ENTRY * entries + 8 + RowCount.for_ridge(draft.study).bits)

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        study, d = draft.study, draft.frame.d
        count_bits = RowCount.for_ridge(study).bits
        require_bits(draft, count_bits + 2 * (3 + 3 * d))
        exponent_bits = 4 if draft.bits - count_bits >= 8 + 10 * d else 3
        bits = draft.bits - count_bits - 2 * exponent_bits

        ranks = range(1, min(d, study.max_rows or d) + 1)
        rank = max(
            (r for r in ranks if GRADIENT_ENTRY * d + FACTOR_ENTRY * factor_entries(r, d) <= bits), default=1
        )
        entries = factor_entries(rank, d)
        # An error in the gradient moves the answer directly, so its entries get two bits more.
        gradient_bits = min(d * (bits + 2 * entries) // (d + entries), bits - 3 * entries)
        tops = (GUARDED_GRADIENT, GUARDED_FACTOR) if study.faulty else (LARGEST_GRADIENT, LARGEST_FACTOR)
        gradient = Quantiser.fitted(np.ones(d), exponent_bits + gradient_bits, 0.5, tops[0], exponent_bits)
        factor = Quantiser.fitted(
            np.ones(entries), exponent_bits + bits - gradient_bits, 0.5, tops[1], exponent_bits
        )

        whitening = np.diag(1 / (z_spreads(draft) * typical_curvature(draft) ** 0.5))
        settings = Settings(
            [0.0] * d,
            whitening.tolist(),
            1.0,
            gradient,
            rank,
            factor,
            float(not draft.frame.loss.smooth),
            typical_curvature(draft) / d,
        )
        return with_settings(draft, settings, admit=next_admit(study, 0))

    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        loss, mean_rows, rank = objectives.loss, self.plan.study.mean_rows, self.factor.rank
        eta, whitened = objectives.eta(self.centre), objectives.z @ self.whitening
        if loss.quadratic:
            slopes, curvatures = loss.slope(eta, objectives.y), loss.curvature(eta, objectives.y)
        else:
            variance = np.square(whitened).sum(axis=2) * self.settings.doubt
            slopes, curvatures = fit_slope(loss, eta, objectives.y, variance, self.dispersion * mean_rows)
        gradients = (slopes[:, None, :] @ whitened)[:, 0]
        if self.settings.caution:
            curvatures += self.settings.caution * (loss.safe_curvature(eta, objectives.y) - curvatures)
        whitened *= np.sqrt(curvatures / mean_rows)[..., None]
        factors = triangular_factor(whitened, rank, public, exact=rank == self.plan.frame.d)
        return np.column_stack(
            [
                self.count.encode(objectives),
                self.settings.gradient.encode(gradients / (mean_rows * self.settings.spread), public),
                self.factor.encode(factors, public),
            ]
        )

    def tally(self, codes: Ints, public: Noise) -> Tally:
        quantiser, d = self.settings.gradient, self.plan.frame.d
        count, gradient_codes, factor_codes = np.split(codes, [1, d + 2], axis=1)
        gradients = quantiser.decode(gradient_codes, public)
        factors, clipped, factor_reach = self.factor.decode(factor_codes, public)
        if self.plan.study.faulty:
            clipped = np.zeros(len(codes))  # a shrunken curvature slows the steps and moves no answer
        others = [
            np.ones(len(codes)),
            self.count.decode(count[:, 0]),
            np.maximum(clipped, gradients.clipped),
            quantiser.reach(gradient_codes) ** 2,
            factor_reach,
            np.einsum("kd,kd->k", gradients.values, gradients.values) / d,
            gradients.values,
        ]
        return self.factor.tally(
            public.groups(group_count(factor_entries(d, d))), factors, np.column_stack(others)
        )

    def read(self, tally: Tally) -> Sums:
        study, penalty, settings, d = (
            self.plan.study,
            self.plan.frame.penalty,
            self.settings,
            self.plan.frame.d,
        )
        others, squares = self.factor.read(tally)
        workers, _, clipped, gradient_reach, factor_reach = others[:, :5].sum(axis=0)
        rows, back = others[:, 1, None], np.linalg.inv(self.whitening)
        squares[:, np.arange(d), np.arange(d)] -= others[:, 4, None] * self.factor.rounding
        curvatures = np.matmul(back.T @ squares, back, out=squares)
        if study.ridge:
            curvatures += rows[..., None] * penalty.curvature
        folded = settings.rank < min(d, study.max_rows or d)
        return Sums(
            centre=self.centre,
            groups=tally.groups,
            workers=workers,
            gradients=settings.spread * others[:, 6:] @ back + rows * penalty.gradient(self.centre),
            curvatures=curvatures,
            clipped=clipped,
            rounding=(back.T * settings.gradient.variances) @ back * gradient_reach * self.dispersion,
            curvature_noise=(folded + 2 * self.factor.rounding.mean() * factor_reach / workers)
            / settings.rank,
            curvature_bias=0.3 * settings.caution,
            floor=np.linalg.eigvalsh((back.T * self.factor.floor(factor_reach, workers)) @ back)[0],
        )

    def settings_at(
        self, centre: Floats, curvature: Floats, workers: float, waves: Sequence[Wave]
    ) -> Settings:
        strengths, directions = np.linalg.eigh(curvature)
        whitening = (directions / np.sqrt(np.maximum(strengths, WEAKEST * strengths[-1]))) @ directions.T
        settings, recent = latest_signals(waves)
        sizes = self.factor.read(recent)[0][0]
        spread = settings["spread"] * (sizes[5] / sizes[0]) ** 0.5
        # A small wave may hold none of a rare outcome, which must still fit when it comes.
        lowest = self.settings.spread / 8 if self.plan.frame.loss.scaled else self.plan.study.mean_rows**-0.5
        spread = float(max(spread, lowest, 1e-9))
        loss, move = self.plan.frame.loss, np.linalg.norm((centre - self.centre) * z_spreads(self.plan))
        return msgspec.structs.replace(
            self.settings,
            caution=0.0 if loss.smooth else float(np.clip(2 * move / loss.threshold, 0.1, 1) ** 2),
            centre=centre.tolist(),
            whitening=whitening.tolist(),
            spread=spread,
            doubt=spread**2 / workers * max(1 - workers / (self.plan.study.workers or 1), 0.1),
            informed=sum(wave.tally.workers for wave in waves),
        )

    def remarks(self, clipped: float) -> list[Finding]:
        if self.plan.study.faulty or clipped < 0.5:
            return []
        message = (
            f"{clipped:.0f} signals were thousands of times the usual size; to expect this, set `faulty`"
        )
        return [Finding("clipping", message)]
