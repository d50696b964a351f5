"""Workers with many rows: each sends its loss expanded around its own fit, as `row_polynomials` describes.

The aggregator adds the polynomials and minimises. That is exact for a quadratic loss, and otherwise as good
as the workers' own fits are near the pooled one. In waves they are nearer: each site then fits its own rows
together with a quadratic that stands for all the sites before it.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats
from fedshot.methods.budget import FINE_BITS, FLEET_BITS
from fedshot.methods.polynomials import Polynomial, monomial_count, monomials_of
from fedshot.methods.row_count import measure_rows, rows_block
from fedshot.methods.row_polynomials import in_pieces, summed_moments
from fedshot.methods.truncation import truncation_bias
from fedshot.models.newton import Derivatives, minimise
from fedshot.models.objective import Objective
from fedshot.models.quadratic import Quadratic, at_least, invert, noise_floor
from fedshot.protocol.blocks import Block, Measurements, RowSum, integer_bits
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, Finding, GroupScores, RowScores, Solution
from fedshot.protocol.statistic import Choices, Statistic
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import Tally
from fedshot.protocol.typical import intercept_direction, z_spreads
from fedshot.protocol.uplink import Uplink

WIDEST_QUARTIC = 24  # coefficients; a quartic in 24 variables has 20,475 terms
# Bits for each moment. A quartic's terms are large and cancel, so with fewer a quadratic does better.
# Sites have good links, so by default they send nearly all that a float holds.
QUADRATIC_BITS, QUARTIC_BITS, SITE_BITS = 6, 24, 48
EXPONENT_BITS = 6  # for each polynomial
FIT_TOLERANCE = 1e-6  # any point near a site's own fit serves as well as the fit itself

# Limits on signs that the expansions do not hold. Lower ones flag more good fits, and higher ones miss bad
# ones. tests/inference/test_verdict.py has cases of both.
STIFFEST = 1.6  # the curvature at the answer over that at the sites' own fits, in any direction
ROUGH = 0.1  # relative error in the curvature or the meat, past which standard errors are approximate


class Degrees(NamedTuple):
    """Of the three polynomials. One of degree 0 is not sent."""

    loss: Literal[2, 4]
    meat: Literal[0, 2, 4]
    distance: Literal[0, 2]


class Settings(Struct, frozen=True, kw_only=True):
    degrees: Degrees
    spreads: list[float]  # of z's columns
    # A worker's own fit minimises its summed loss plus this quadratic, so that it always exists.
    centre: list[float]
    curvature: list[list[float]]


class Distance(NamedTuple):
    """How far the answer lies from where the rows were expanded."""

    mean_square: float = 0.0  # of the move in eta, with rows weighted by their curvature
    stiffening: float = 1.0  # the most that the curvature has grown, in any direction


def _degrees(draft: Plan, quartic: bool) -> Degrees:
    model, sites = draft.model, draft.study.has_sites
    top: Literal[2, 4] = 4 if quartic and model.additive and model.smooth and draft.d <= WIDEST_QUARTIC else 2
    meat: Literal[0, 2, 4] = top if sites else 0  # a fleet's groups give standard errors without it
    all_exact = model.quadratic and meat != 2
    return Degrees(loss=2 if model.quadratic else top, meat=meat, distance=0 if all_exact else 2)


def _blocks(plan: Plan, degrees: Degrees, entry_bits: int = 0) -> list[Block]:
    entry_bits = entry_bits or (QUARTIC_BITS if 4 in degrees else QUADRATIC_BITS)
    blocks: list[Block] = [rows_block(plan.study)]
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


def _weak_prior(spreads: Floats) -> Quadratic:
    """As if each standardised coefficient were known to ±1, which is about one row's worth."""
    return Quadratic.around(np.zeros(len(spreads)), np.diag(spreads**2))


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
        self.blocks = _blocks(plan, settings.degrees)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        if draft.study.has_sites:
            return _bits(_blocks(draft, _degrees(draft, quartic=True), SITE_BITS))
        return max(FLEET_BITS * draft.d, _bits(_blocks(draft, _degrees(draft, quartic=False), FINE_BITS)))

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        quartic_fits = uplink.fewest_bits(_blocks(draft, _degrees(draft, quartic=True))) <= draft.bits
        spreads = z_spreads(draft)
        settings = Settings(
            degrees=_degrees(draft, quartic=quartic_fits),
            spreads=spreads.tolist(),
            centre=[0.0] * draft.d,
            curvature=_weak_prior(spreads).curvature.tolist(),
        )
        return Choices(settings, magnitudes={})

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        rows = measure_rows(objective, self.blocks)
        penalty = self.plan.penalty + self.prior * (1 / objective.rows)
        starts = np.tile(self.centre, (objective.workers, 1))
        fits = minimise(objective, penalty, starts, tolerance=FIT_TOLERANCE).points
        pieces = in_pieces(objective) if self.plan.model.additive else [objective]
        moments = summed_moments(pieces, fits, self.monomials)
        return {**rows, **{name: own / self._units(name) for name, own in moments.items()}}

    def recentre(self, waves: Sequence[Wave]) -> Settings:
        sums = _together(waves).sums("rows", "loss", by_group=False)
        penalty = self.plan.penalty * _rows(sums) + _weak_prior(self.spreads)
        centre, _ = self._minimum(sums, penalty)
        curvature = self._at(centre, sums, "loss").curvature[0] + penalty.curvature
        curvature = at_least(curvature, self.spreads.min() ** 2)
        return msgspec.structs.replace(self.settings, centre=centre.tolist(), curvature=curvature.tolist())

    def solve(self, waves: Sequence[Wave]) -> Solution:
        plan, has_meat = self.plan, "meat" in self.monomials
        sums = _together(waves).sums(by_group=not has_meat)
        rows = _rows(sums)
        point, converged = self._minimum(sums, plan.penalty * rows)
        loss = self._at(point, sums, "loss")
        curvatures = loss.curvature + np.multiply.outer(sums["rows"], plan.penalty.curvature)
        curvature = curvatures.sum(axis=0)
        # An entry of the curvature is twice a moment.
        floor = (
            noise_floor(plan.d, 4 * sums.variances["loss"].max())
            * plan.study.mean_rows
            * self.spreads.max() ** 2
        )
        distance = self._distance(point, sums, curvature, floor)

        scores: GroupScores | RowScores
        if has_meat:
            scores, rough_errors = self._row_scores(point, sums, curvature, distance)
        else:
            values = loss.gradient + np.outer(sums["rows"], plan.penalty.gradient(point))
            scores, rough_errors = GroupScores(values, curvatures), False

        intercept = intercept_direction(plan)
        bias = truncation_bias(
            plan,
            degree=self.settings.degrees.loss,
            third_derivative_ratio=plan.model.third_derivative_ratio,
            rows=rows,
            mean_square_move=distance.mean_square,
            row_curvature=_along(intercept, curvature) / rows,
            slope_variance=_along(intercept, scores.covariance) / rows,
        )
        return Solution(
            point=point,
            converged=converged,
            rows=rows,
            curvature=curvature,
            curvature_floor=floor,
            scores=scores,
            added_noise=self._gradient_noise(point, sums),
            approximation_error=float(bias),
            rough_errors=rough_errors,
            clipping=Clipping(share=max(sums.clipped.values()) / sums.workers),
            caveats=[_TOO_STIFF] if distance.stiffening > STIFFEST else [],
            details={"degree": self.settings.degrees.loss},
        )

    def _units(self, name: str) -> Floats:
        """Each moment's size at a typical worker, in which it is sent."""
        return self.monomials[name].values(self.spreads) * self.plan.study.mean_rows

    def _coefficients(self, sums: Sums, name: str) -> Floats:
        """(groups, monomials) of a summed polynomial in φ."""
        return sums[name] * self._units(name) * self.monomials[name].multiplicities

    def _at(self, point: Floats, sums: Sums, name: str) -> Derivatives:
        return self.monomials[name].derivatives(self._coefficients(sums, name), point)

    def _minimum(self, sums: Sums, penalty: Quadratic) -> tuple[Floats, bool]:
        """Of the summed loss plus a penalty, and whether it has one. Rounding can take that away."""
        rows = _rows(sums)
        mean_loss = Polynomial(self.monomials["loss"], self._coefficients(sums, "loss").sum(axis=0) / rows)
        [point], [converged] = minimise(mean_loss, penalty * (1 / rows), self.centre[None])
        return point, bool(converged)

    def _gradient_noise(self, point: Floats, sums: Sums) -> Floats:
        monomials = self.monomials["loss"]
        per_moment = monomials.gradients(point[None])[0] * self._units("loss") * monomials.multiplicities
        return np.asarray((per_moment * sums.variances["loss"]) @ per_moment.T)

    def _distance(self, point: Floats, sums: Sums, curvature: Floats, floor: float) -> Distance:
        if "distance" not in self.monomials:
            return Distance()
        distance = self._at(point, sums, "distance")
        mean_square = max(distance.value.sum(), 0) / _along(intercept_direction(self.plan), curvature)
        # That mean overlooks rows of faint curvature, whose quartics become walls far from their centre.
        as_expanded = distance.curvature.sum(axis=0) / 2 + _rows(sums) * self.plan.penalty.curvature
        stiffening = np.linalg.eigvals(invert(as_expanded, floor) @ curvature).real.max()
        return Distance(mean_square=float(mean_square), stiffening=float(stiffening))

    def _row_scores(
        self, point: Floats, sums: Sums, curvature: Floats, distance: Distance
    ) -> tuple[RowScores, bool]:
        """The meat at the answer, and whether it is rough."""
        rows, mean_score = _rows(sums), self.plan.penalty.gradient(point)
        meat = self._at(point, sums, "meat").curvature[0] - rows * np.outer(mean_score, mean_score)
        change = max(distance.mean_square**0.5, abs(distance.stiffening - 1))
        rough = not self.plan.model.quadratic and change > ROUGH
        if self.settings.degrees.meat == 2:
            # A quadratic holds the slopes at the sites' own fits. At the answer, each has gained curvature·t.
            row_curvature = _along(intercept_direction(self.plan), curvature) / rows
            missing = distance.mean_square * row_curvature * curvature
            rough |= bool(np.trace(missing) > ROUGH * np.trace(meat))
            meat = meat + missing
        return RowScores(meat), rough


_TOO_STIFF = Finding(
    "no-convergence",
    "some rows' fitted values lie far from where their site expanded the loss; "
    "the outcome may be nearly separated",
)


def _together(waves: Sequence[Wave]) -> Wave:
    """Polynomials in φ add up, whichever centre each was expanded around."""
    return Wave(waves[-1].estimator, Tally.merge(wave.tally for wave in waves))


def _rows(sums: Sums) -> float:
    return float(sums.total("rows"))


def _along(direction: Floats, matrix: Floats) -> float:
    return max(float(direction @ matrix @ direction), 1e-100)
