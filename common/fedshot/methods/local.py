"""Workers with many rows: each sends its loss expanded around its own fit, as `row_polynomials` describes.

`site_fit` says where a worker expands, and `site_sums` how the aggregator adds the polynomials and minimises.
That is exact for a quadratic loss, and otherwise as good as the workers' own fits are near the pooled one. In
waves they are nearer: each site then fits its own rows together with a quadratic that stands for all the
sites before it. In a later round, all expand at the last round's answer.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fedshot import limits
from fedshot.arrays import Floats, Ints
from fedshot.inference.advice import next_round
from fedshot.inference.diagnosis import terms_along
from fedshot.methods.budget import FINE_BITS, FLEET_BITS, has_few_workers
from fedshot.methods.polynomials import monomial_count, monomials_of
from fedshot.methods.row_count import counted_rows, measure_rows, rows_block
from fedshot.methods.row_polynomials import in_pieces, summed_moments
from fedshot.methods.site_fit import near_the_centre, site_fits
from fedshot.methods.site_sums import FARTHEST_MOVE, Outlier, SiteSums
from fedshot.models.objective import Objective
from fedshot.models.quadratic import Quadratic, at_least, noise_floor
from fedshot.protocol.blocks import Block, Integer, Measurements, RowSum, integer_bits
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, Finding, GroupScores, RowScores, Solution
from fedshot.protocol.statistic import Choices, Start, Statistic
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import MAX_GROUPS, Tally
from fedshot.protocol.typical import intercept_direction, z_spreads
from fedshot.protocol.uplink import Uplink
from fedshot.study import Positive
from fedshot.study.declared import marginal

# In coefficients. A quartic in 24 has 20,475 terms, and one in 32 three times as many. That cost is left to a
# later round, which is run only when the first was not accurate enough.
WIDEST_FIRST_QUARTIC, WIDEST_QUARTIC = 24, 32
# Bits for each moment. A quartic's terms are large and cancel, so with fewer a quadratic does better.
# Sites have good links, so by default they send nearly all that a float holds.
QUADRATIC_BITS, QUARTIC_BITS, SITE_BITS = 6, 24, 48
EXPONENT_BITS = 6  # for each polynomial
LARGEST_MOMENT = 2.0**16  # of a row at the end of the ranges; a tally leaves 2²⁴ more for outlying columns
FAINT_PRIOR = 1e-6  # on each standardised coefficient; it only makes sure that a worker's own fit exists
CELLS = 1 << 40  # so many that no two sites share one
PINNED = 1e15  # the curvature of a prior that no rows can move


class Degrees(NamedTuple):
    """Of the three polynomials. One of degree 0 is not sent."""

    loss: Literal[2, 4]
    meat: Literal[0, 2, 4]
    distance: Literal[0, 2, 4]


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    degrees: Degrees
    spreads: list[float]  # of z's columns
    # A worker's own fit minimises its summed loss plus this quadratic, so that it always exists.
    centre: list[float]
    curvature: list[list[float]]
    largest_slope: Positive = 1.0  # of a row, within the study's ranges
    counts_dropped: bool = False  # whether a worker also says how many rows it dropped for missing values


def _degrees(draft: Plan, quartic: bool) -> Degrees:
    model = draft.model
    widest = WIDEST_QUARTIC if draft.round > 1 else WIDEST_FIRST_QUARTIC
    highest: Literal[2, 4] = 4 if quartic and model.additive and draft.d <= widest else 2
    top = highest if model.smooth else 2
    meat: Literal[0, 2, 4] = top if draft.study.has_sites else 0  # a fleet's groups give standard errors
    if model.quadratic:
        return Degrees(loss=2, meat=meat, distance=2 if meat == 2 else 0)
    return Degrees(loss=top, meat=meat, distance=highest)


def _blocks(plan: Plan, degrees: Degrees, counts_dropped: bool, entry_bits: int = 0) -> list[Block]:
    entry_bits = entry_bits or (QUARTIC_BITS if 4 in degrees else QUADRATIC_BITS)
    blocks: list[Block] = [rows_block(plan.study)]
    if counts_dropped:
        blocks.append(Integer(name="dropped", highest=limits.MAX_ROWS))
    for stream, (name, degree) in enumerate(degrees._asdict().items()):
        if degree:
            entries = monomial_count(plan.d, degree)
            fewest_bits = EXPONENT_BITS + entry_bits * entries
            blocks.append(
                RowSum(name=name, key="width", stream=stream, entries=entries, fewest_bits=fewest_bits)
            )
    return blocks


def _bits(blocks: list[Block]) -> int:
    return integer_bits(blocks) + sum(block.fewest_bits for block in blocks if isinstance(block, RowSum))


class LocalPolynomial(Statistic):
    needs_additive_loss = False
    settings: Settings

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        if 4 in settings.degrees and plan.d > WIDEST_QUARTIC:
            raise ValueError(f"a quartic is limited to {WIDEST_QUARTIC} coefficients")
        self.spreads, self.centre = plan.vector(settings.spreads, positive=True), plan.vector(settings.centre)
        self.prior = Quadratic.around(self.centre, plan.matrix(settings.curvature))
        self.monomials = {
            name: monomials_of(plan.d, k) for name, k in settings.degrees._asdict().items() if k
        }
        self.blocks = _blocks(plan, settings.degrees, settings.counts_dropped)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        if has_few_workers(draft):
            return _bits(_blocks(draft, _degrees(draft, quartic=True), draft.study.has_sites, SITE_BITS))
        quadratics = _blocks(
            draft, _degrees(draft, quartic=False), counts_dropped=False, entry_bits=FINE_BITS
        )
        return max(FLEET_BITS * draft.d, _bits(quadratics))

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        def fits(quartic: bool, counts_dropped: bool) -> bool:
            return uplink.fewest_bits(_blocks(draft, _degrees(draft, quartic), counts_dropped)) <= draft.bits

        spreads, highest_label = z_spreads(draft), marginal(draft.study, draft.formula.response).high
        counts_dropped = draft.study.has_sites and fits(quartic=False, counts_dropped=True)
        settings = Settings(
            degrees=_degrees(draft, quartic=fits(quartic=True, counts_dropped=counts_dropped)),
            spreads=spreads.tolist(),
            centre=[0.0] * draft.d,
            curvature=np.diag(FAINT_PRIOR * spreads**2).tolist(),
            largest_slope=1.0 if draft.model.scaled else max(highest_label, 1),
            counts_dropped=counts_dropped,
        )
        return Choices(settings, magnitudes={})

    @classmethod
    def choose_at(cls, draft: Plan, uplink: type[Uplink], start: Start) -> Choices:
        first = cls.choose(draft, uplink)
        assert isinstance(first.settings, Settings)
        pinned = (PINNED * np.eye(draft.d)).tolist()
        return first._replace(settings=replace(first.settings, centre=start.point.tolist(), curvature=pinned))

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        penalty = self.plan.penalty + self.prior * (1 / objective.rows)
        fits = site_fits(objective, penalty, self.centre, self.plan.model)
        if not self.plan.study.has_sites and not self.plan.model.scaled:
            fits = near_the_centre(objective, fits, self.centre, intercept_direction(self.plan))
        pieces = in_pieces(objective) if self.plan.model.additive else [objective]
        moments = summed_moments(pieces, fits, self.monomials)
        scaled = {name: own / self._units(name) for name, own in moments.items()}
        return {**measure_rows(objective, self.blocks), **scaled}

    def tally(self, uplink: Uplink, codes: Ints, public: Noise) -> Tally:
        """Each site has its own cell. Beside another's, the curvature of one with no events is lost."""
        if not self.plan.study.has_sites:
            return uplink.tally(codes, public)
        tallies = []
        for site, state in enumerate(public.states.tolist()):
            own = uplink.tally(codes[[site]], Noise(public.states[[site]]))
            tallies.append(dataclasses.replace(own, keys=own.keys + state % CELLS * MAX_GROUPS))
        return Tally.merge(tallies)

    def recentre(self, waves: Sequence[Wave]) -> Settings:
        sites = self._added(_together(waves).sums())
        # As if each standardised coefficient were known to ±1, which steadies the first centres.
        steadying = Quadratic.around(np.zeros(self.plan.d), np.diag(self.spreads**2))
        penalty = self.plan.penalty * sites.rows.sum() + steadying
        centre, _ = sites.minimum(penalty, self.centre)
        curvature = at_least(sites.at(centre).curvatures.sum(axis=0), 0) + penalty.curvature
        return replace(self.settings, centre=centre.tolist(), curvature=curvature.tolist())

    def solve(self, waves: Sequence[Wave]) -> Solution:
        plan, sums = self.plan, _together(waves).sums()
        sites, rows = self._added(sums), float(sums.total("rows"))
        point, converged = sites.minimum(plan.penalty * rows, self.centre)
        loss, penalty_score = sites.at(point), plan.penalty.gradient(point)
        curvatures = loss.curvatures + np.multiply.outer(sums["rows"], plan.penalty.curvature)
        scores: GroupScores | RowScores
        if "meat" in self.monomials:
            scores = RowScores(loss.meat() - rows * np.outer(penalty_score, penalty_score))
        else:
            scores = GroupScores(loss.gradients + np.outer(sums["rows"], penalty_score), curvatures)

        added_noise = self._gradient_noise(point, sums)
        if "meat" in self.monomials:  # rounding may have made it too small by this much
            added_noise += self._curvature_floor(point, sums, "meat") * np.eye(plan.d)
        of_counts = 0.0 if plan.model.largest_curvature else loss.error_of_counts(scores.covariance)
        return Solution(
            point=point,
            converged=converged,
            rows=rows,
            counted_rows=counted_rows(sums),
            dropped_rows=round(float(sums.total("dropped"))) if self.settings.counts_dropped else None,
            curvature=curvatures.sum(axis=0),
            curvature_floor=self._curvature_floor(point, sums, "loss"),
            scores=scores,
            added_noise=added_noise,
            approximation=loss.error + of_counts,
            curvature_error=loss.curvature_error,
            curvature_as_measured=loss.curvature_as_measured,
            clipping=Clipping(share=max(sums.clipped.values()) / sums.workers),
            caveats=_nearly_separated(plan, loss.outlier),
            details={"degree": self.settings.degrees.loss},
        )

    def _units(self, name: str) -> Floats:
        """Each moment's size at a typical worker, in which it is sent. Large counts are scaled to fit."""
        largest = self.settings.largest_slope ** (2 if name == "meat" else 1)
        scale = max(1, largest / LARGEST_MOMENT)
        return self.monomials[name].values(self.spreads) * self.plan.study.mean_rows * scale

    def _added(self, sums: Sums) -> SiteSums:
        in_phi = {
            name: sums[name] * self._units(name) * own.multiplicities for name, own in self.monomials.items()
        }
        return SiteSums(self.plan, self.monomials, in_phi, sums["rows"])

    def _curvature_floor(self, point: Floats, sums: Sums, name: str) -> float:
        """The most that rounding is likely to have moved an eigenvalue of this polynomial's curvature."""
        monomials = self.monomials[name]
        variances = sums.variances[name] * (self._units(name) * monomials.multiplicities) ** 2
        # Each entry of the curvature is a sum of coefficients, times a monomial and a factor of 2 or more.
        entry_variance = 2 * monomials.derivatives(variances[None], point**2).curvature.max()
        return noise_floor(self.plan.d, float(entry_variance))

    def _gradient_noise(self, point: Floats, sums: Sums) -> Floats:
        monomials = self.monomials["loss"]
        per_moment = monomials.gradients(point[None])[0] * self._units("loss") * monomials.multiplicities
        return np.asarray((per_moment * sums.variances["loss"]) @ per_moment.T)


def _nearly_separated(plan: Plan, outlier: Outlier | None) -> list[Finding]:
    if outlier is None or outlier.move < FARTHEST_MOVE:
        return []
    outcome, terms = plan.formula.response.variable, terms_along(plan, outlier.direction[:, None])
    message = f"some rows' {outcome} is predicted perfectly, or nearly, so the fit may run away in: {terms}"
    cure = f"drop a term, or if their outcomes do vary, {next_round(plan)}"
    return [Finding("separation", f"{message}; {cure}")]


def _together(waves: Sequence[Wave]) -> Wave:
    """Polynomials in φ add up, whichever centre each was expanded around."""
    return Wave(waves[-1].estimator, Tally.merge(wave.tally for wave in waves))
