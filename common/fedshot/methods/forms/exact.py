"""Squared loss in a fleet. The loss is a quadratic, so only rounding separates this from the pooled fit."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from fedshot.arrays import Ints
from fedshot.inference.diagnosis import check_curvature, check_excess
from fedshot.inference.uncertainty import distance, group_count, invert, sandwich
from fedshot.methods.forms import FLEET_BITS
from fedshot.methods.forms.factors import FactorChannel, factor_entries, triangular_factor
from fedshot.methods.forms.row_count import RowCount
from fedshot.models.objective import Objectives
from fedshot.protocol.bits import Layout
from fedshot.protocol.estimator import Estimate, Estimator, Wave, require_bits, with_settings
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally
from fedshot.protocol.typical import row_reach, z_spreads
from fedshot.results.result import Finding
from fedshot.uplinks import Quantiser

WIDEST_REACH = 1000.0
FINE_ENTRY = 8  # bits at which rounding a one-row worker's entries is lost in the sampling error


class Settings(Struct, frozen=True, tag_field="form", tag="exact", forbid_unknown_fields=True):
    rank: int
    spreads: list[float]  # of z's columns
    quantiser: Quantiser


class ExactQuadratic(Estimator):
    """Sends the triangular factor of [z, label − offset], whose square holds the whole quadratic."""

    name = "surrogate"
    boxed = False

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        settings = msgspec.convert(plan.settings, Settings)
        # Dividing by these makes a typical worker's columns about 1 long.
        self.lengths = np.append(plan.vector(settings.spreads, positive=True), 1) * plan.study.mean_rows**0.5
        self.factor = FactorChannel(settings.quantiser, settings.rank, plan.frame.d + 1)
        self.count = RowCount.for_ridge(plan.study)
        self.layout = Layout([self.count.size, *settings.quantiser.sizes])

    @staticmethod
    def rank(draft: Plan) -> int:
        return min(draft.frame.d, draft.study.max_rows or draft.frame.d)

    @classmethod
    def fine_bits(cls, draft: Plan) -> int:
        """The budget from which rounding hardly matters. More rows make a worker's own answer sharper."""
        entries = factor_entries(cls.rank(draft), draft.frame.d + 1)
        entry_bits = FINE_ENTRY + np.log2(draft.study.mean_rows) / 2
        return int(entries * entry_bits) + 3 + RowCount.for_ridge(draft.study).bits

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return max(cls.fine_bits(draft), min(FLEET_BITS * draft.frame.d, 3 * cls.fine_bits(draft)))

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        study, rank, spreads = draft.study, cls.rank(draft), z_spreads(draft)
        entries, count_bits = factor_entries(rank, draft.frame.d + 1), RowCount.for_ridge(study).bits
        require_bits(draft, count_bits + 2 + entries)
        bits = draft.bits - count_bits
        exponent_bits = min(3 + (bits >= 12 * entries), bits - entries)

        z_reach, label_reach = row_reach(draft)
        share = (study.max_rows or np.inf) / study.mean_rows
        # Twice the declared limit leaves room for a worker that has grown since the study was written.
        top = min(WIDEST_REACH, max(*(z_reach / spreads), label_reach, 1) * (2 * share) ** 0.5)
        quantiser = Quantiser.fitted(np.ones(entries), bits, 0.7, top, exponent_bits)
        return with_settings(draft, Settings(rank, spreads.tolist(), quantiser))

    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        rows = np.concatenate([objectives.z, (objectives.y - objectives.offset)[..., None]], axis=2)
        rank = self.factor.rank
        # Row d + 1 of the factor holds only the worker's own least loss, which moves no minimiser.
        factors = triangular_factor(rows / self.lengths, rank, public, exact=rank == self.plan.frame.d)
        return np.column_stack([self.count.encode(objectives), self.factor.encode(factors, public)])

    def tally(self, codes: Ints, public: Noise) -> Tally:
        factors, clipped, reach = self.factor.decode(codes[:, 1:], public)
        size = np.einsum("krc,krc->k", factors, factors)
        others = np.column_stack(
            [np.ones(len(codes)), self.count.decode(codes[:, 0]), clipped, reach, reach * size]
        )
        groups = public.groups(group_count(factor_entries(self.factor.columns, self.factor.columns)))
        return self.factor.tally(groups, factors, others)

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        frame, lengths = self.plan.frame, self.lengths
        others, squares = self.factor.read(waves[0].tally)
        workers, _, clipped, reach, weighted_reach = others.sum(axis=0)
        typical_reach = weighted_reach / np.trace(squares.sum(axis=0))
        squares -= others[:, 3, None, None] * np.diag(self.factor.rounding)
        squares *= np.outer(lengths, lengths)
        rows = others[:, 1] * self.plan.study.mean_rows
        curvatures = squares[:, :-1, :-1] + rows[:, None, None] * frame.penalty.curvature
        slopes = rows[:, None] * frame.penalty.slope - squares[:, :-1, -1]

        rounding = self.factor.rounding * lengths**2
        floor = (self.factor.floor(reach, workers) * lengths**2)[:-1].max()
        curvature = curvatures.sum(axis=0)
        inverse = invert(curvature, floor)
        point = -inverse @ slopes.sum(axis=0)
        uncertainty = sandwich(slopes + curvatures @ point, curvatures, inverse)

        findings = check_curvature(self.plan, curvature, floor)
        if clipped:
            message = (
                f"{clipped:.0f} signals are larger than the study's declared ranges and `max_rows` allow"
            )
            findings.append(Finding("clipping", message))
        details = {"form": "exact", "degree": 2}
        if uncertainty is not None and not findings:
            # Rounding moves a row's residual, and its columns, which then multiply that residual.
            ends = np.append(point, -1)
            residual = max(ends @ squares.sum(axis=0) @ ends, 0) + reach * rounding @ ends**2
            noise = rounding @ ends**2 * inverse + residual * (inverse * rounding[:-1]) @ inverse
            noise *= typical_reach / self.factor.rank
            details["excess"] = excess = distance(frame.basis, noise, uncertainty.covariance - noise)
            findings += check_excess(excess, 0.0, "")
        return Estimate(point, uncertainty, clipped / workers, findings, details)
