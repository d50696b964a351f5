"""Sites with many rows: each sends its loss expanded around its own fit.

A row's loss depends on φ through one number, so its expansion is a polynomial in that number. Multiplied out
and summed over rows, it becomes a polynomial in φ. Up to three are sent:

- the loss itself;
- one whose curvature is Σ slope²·z·zᵀ, the meat of standard errors that are robust by row;
- the curvature-weighted squared distance from the site's own fit, which tells whether the expansion holds.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats, Ints
from fedshot.inference.diagnosis import check_curvature, check_excess, check_separation
from fedshot.inference.uncertainty import distance, group_count, invert, sandwich
from fedshot.methods.forms import FLEET_BITS
from fedshot.methods.forms.monomials import monomial_count, monomials_of
from fedshot.methods.forms.row_count import RowCount
from fedshot.models.objective import Objectives, Quadratic
from fedshot.models.rows import BATCH_ROWS
from fedshot.protocol.bits import Layout
from fedshot.protocol.estimator import Estimate, Estimator, Uncertainty, Wave, require_bits, with_settings
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally
from fedshot.protocol.typical import level_direction, z_spreads
from fedshot.results.result import Finding
from fedshot.uplinks import Quantiser
from fedshot.uplinks.quantiser import WIDEST_ENTRY

WIDEST_QUARTIC = 24  # coefficients; a quartic in 24 variables has 20,475 terms
COARSEST, COARSEST_QUARTIC, FINE = 6, 24, 16  # bits an entry
REACHES = (2.0 ** np.arange(-20, 43)).tolist()
EXPONENT_BITS = 6
FRACTION_BITS = 44
LARGEST_SUM = 2.0**40
NODES = 0.35 * np.cos(np.pi * (np.arange(4) + 0.5) / 4)  # moves in eta at which a quartic matches the slope
FIT_CUBIC = np.linalg.inv(np.vander(NODES, increasing=True))
LOSS, MEAT, DISTANCE = range(3)
STIFFEST = 1.6  # curvature at the answer over that at the sites' own fits, in any direction
ROUGH = 0.01  # mean square move in eta, past which the meat of a loss that is not quadratic is approximate


class Settings(Struct, frozen=True, tag_field="form", tag="local", forbid_unknown_fields=True):
    degrees: tuple[Literal[2, 4], Literal[0, 2, 4], Literal[0, 2]]  # loss, meat, distance; 0 is not sent
    width: Annotated[int, Meta(ge=1, le=WIDEST_ENTRY)]
    spreads: list[float]  # of z's columns
    # A site's own fit minimises its summed loss plus this quadratic, so that it always exists.
    centre: list[float]
    curvature: list[list[float]]
    informed: int = 0  # signals behind the centre


class LocalPolynomial(Estimator):
    name = "surrogate"
    boxed = False
    advice = 'use method "waves"'  # when the expansions do not hold

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        if 4 in settings.degrees and plan.frame.d > WIDEST_QUARTIC:
            raise ValueError(f"a quartic is limited to {WIDEST_QUARTIC} coefficients")
        self.spreads = plan.vector(settings.spreads, positive=True)
        self.prior = Quadratic.around(plan.vector(settings.centre), plan.matrix(settings.curvature))
        self.count = RowCount.of(plan.study)
        self.parts = {part: monomials_of(plan.frame.d, k) for part, k in enumerate(settings.degrees) if k}
        self.quantisers = {
            part: Quantiser([settings.width] * monomials.count, [1.0] * monomials.count, REACHES)
            for part, monomials in self.parts.items()
        }
        self.layout = Layout([self.count.size, *(s for q in self.quantisers.values() for s in q.sizes)])

    @staticmethod
    def degrees(draft: Plan, quartic: bool) -> tuple[int, int, int]:
        loss, sites = draft.frame.loss, draft.study.has_sites
        top = 4 if quartic and loss.smooth and draft.frame.d <= WIDEST_QUARTIC else 2
        exact = loss.quadratic and (top == 4 or not sites)
        return 2 if loss.quadratic else top, top if sites else 0, 0 if exact else 2

    @classmethod
    def bits_at(cls, draft: Plan, quartic: bool, width: int) -> int:
        counts = [monomial_count(draft.frame.d, k) for k in cls.degrees(draft, quartic) if k]
        return RowCount.of(draft.study).bits + sum(EXPONENT_BITS + width * count for count in counts)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        if draft.study.has_sites:
            return cls.bits_at(draft, True, WIDEST_ENTRY)
        return max(FLEET_BITS * draft.frame.d, cls.bits_at(draft, False, FINE))

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        require_bits(draft, cls.bits_at(draft, False, COARSEST))
        quartic = draft.bits >= cls.bits_at(draft, True, COARSEST_QUARTIC)
        width = max(w for w in range(WIDEST_ENTRY + 1) if cls.bits_at(draft, quartic, w) <= draft.bits)
        spreads = z_spreads(draft)
        # As if each standardised coefficient were known to ±1: about one row's worth.
        prior = {"centre": [0.0] * draft.frame.d, "curvature": np.diag(spreads**2).tolist()}
        fields = {"degrees": cls.degrees(draft, quartic), "width": width, "spreads": spreads.tolist()}
        return with_settings(draft, msgspec.convert(fields | prior, Settings))

    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        codes = [self.count.encode(objectives)]
        penalty = self.plan.frame.penalty + self.prior * (1 / objectives.n)
        own, _ = objectives.minimise(penalty, np.array(self.settings.centre), tolerance=1e-6)
        eta = objectives.eta(own)
        for part, monomials in self.parts.items():
            weights = np.empty((monomials.degree + 1, *eta.shape))
            for first in range(0, objectives.n, BATCH_ROWS):  # a large site's steps would leave the cache
                rows = np.s_[..., first : first + BATCH_ROWS]
                expansion = self._expansion(part, eta[rows], objectives.y[rows])
                weights[rows] = _shifted(expansion, eta[rows] - objectives.offset[rows])
            sums = [monomials.moments(z, weights[:, i]) for i, z in enumerate(objectives.z)]
            values = np.array(sums) / (objectives.n * monomials.values(self.spreads))
            codes.append(self.quantisers[part].encode(values, public.stream(part)))
        return np.column_stack(codes)

    def _expansion(self, part: int, eta: Floats, y: Floats) -> Floats:
        """(degree + 1, k, n): each row's polynomial in the move of its eta, lowest power first."""
        loss, degree, zero = self.plan.frame.loss, self.settings.degrees[part], np.zeros_like(eta)
        if part == DISTANCE:
            return np.array([zero, zero, loss.curvature(eta, y)])
        if degree == 2:
            slope = loss.slope(eta, y)
            return np.array(
                [zero, slope, loss.curvature(eta, y) / 2] if part == LOSS else [zero, zero, slope**2 / 2]
            )
        slopes = np.array([loss.slope(eta + node, y) for node in NODES])
        slope, curvature, bend, twist = np.tensordot(FIT_CUBIC, slopes, 1)
        if part == MEAT:  # the square of the slope's tangent, integrated twice
            return np.array([zero, zero, slope**2 / 2, slope * curvature / 3, curvature**2 / 12])
        # Each row's quartic is kept convex, so that the sum has one minimum however far that lies.
        twist = np.maximum(twist, bend**2 / (3 * np.maximum(curvature, 1e-12)))
        return np.array([zero, slope, curvature / 2, bend / 3, twist / 4])

    def tally(self, codes: Ints, public: Noise) -> Tally:
        share = self.count.decode(codes[:, 0])[:, None]
        fields = np.split(
            codes[:, 1:], np.cumsum([len(q.sizes) for q in self.quantisers.values()])[:-1], axis=1
        )
        received = [
            q.decode(own, public.stream(part))
            for (part, q), own in zip(self.quantisers.items(), fields, strict=True)
        ]
        sums = np.hstack([part.values for part in received]) * share
        clipped = np.any([part.clipped for part in received], axis=0) | (
            np.abs(sums).max(axis=1) > LARGEST_SUM
        )
        rounding = (self.quantisers[LOSS].reach(fields[LOSS])[:, None] * share) ** 2
        values = np.column_stack([np.ones(len(codes)), share, clipped, rounding, sums])
        groups = public.groups(1 if self.plan.study.has_sites else group_count(values.shape[1]))
        return Tally.of_wide(
            len(codes), groups, np.clip(values, -LARGEST_SUM, LARGEST_SUM) * 2.0**FRACTION_BITS
        )

    def read(self, waves: Sequence[Wave]) -> tuple[Floats, dict[int, Floats]]:
        """Each group's (workers, rows, clipped, rounding), and its summed polynomials in spreads·φ."""
        sums = Tally.merge(wave.tally for wave in waves).sums / 2.0**FRACTION_BITS
        mean_rows = self.plan.study.mean_rows
        others, *parts = np.split(sums, np.cumsum([4, *(m.count for m in self.parts.values())])[:-1], axis=1)
        polynomials = {
            part: moments * monomials.multiplicities * mean_rows
            for (part, monomials), moments in zip(self.parts.items(), parts, strict=True)
        }
        return others * [1, mean_rows, 1, mean_rows**2], polynomials

    def solve(self, polynomial: Floats, penalty: Quadratic) -> tuple[Floats, Floats, bool]:
        """The minimiser of a summed loss plus a penalty, the curvature there, and whether it settled."""
        spreads, scale = self.spreads, np.outer(self.spreads, self.spreads)
        scaled = Quadratic(penalty.curvature / scale, penalty.slope / spreads)
        found, settled = self.parts[LOSS].minimise(
            polynomial, scaled, np.array(self.settings.centre) * spreads
        )
        point = found / spreads
        return point, self._curvatures(LOSS, polynomial[None], point)[0] + penalty.curvature, settled

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        plan, frame, spreads = self.plan, self.plan.frame, self.spreads
        others, polynomials = self.read(waves)
        workers, rows, clipped, reach = others.sum(axis=0).tolist()
        point, curvature, settled = self.solve(polynomials[LOSS].sum(axis=0), frame.penalty * rows)
        rounding = reach * self.quantisers[LOSS].variances[0]
        floor = 4 * (frame.d * rounding) ** 0.5 * spreads.max() ** 2
        inverse, level = invert(curvature, floor), level_direction(plan)
        gradients = self.parts[LOSS].gradients(point * spreads) * spreads
        moves = (gradients * self.parts[LOSS].multiplicities[:, None]) @ inverse
        noise, pull = rounding * moves.T @ moves, frame.penalty.gradient(point)

        # The mean square, by curvature, of how far rows' eta lies from where their site expanded it.
        weight, moved, stiffening = max(float(level @ curvature @ level), 1e-100), 0.0, 1.0
        if DISTANCE in self.parts:
            summed = polynomials[DISTANCE].sum(axis=0)
            moved = max(float(summed @ self.parts[DISTANCE].values(point * spreads)), 0) / weight
            # That mean overlooks rows of faint curvature, whose quartics become walls far from their centre.
            expanded = self._curvatures(DISTANCE, summed[None], point)[0] / 2 + rows * frame.penalty.curvature
            stiffening = float(np.linalg.eigvals(invert(expanded, floor) @ curvature).real.max())

        uncertainty: Uncertainty | None
        if MEAT in self.parts:
            meat = self._curvatures(MEAT, polynomials[MEAT], point)[0] - rows * np.outer(pull, pull)
            approximate = not frame.loss.quadratic and max(moved, (stiffening - 1) ** 2) > ROUGH
            if self.settings.degrees[MEAT] == 2:  # residuals from a site's own fit are too small by this much
                missing = moved * weight / rows * curvature
                approximate |= bool(np.trace(missing) > 0.1 * np.trace(meat))
                meat = meat + missing
            uncertainty = Uncertainty(
                inverse @ meat @ inverse + noise, max(rows - frame.d, 1), None, approximate
            )
        else:
            counts = others[:, 1, None]
            scores = polynomials[LOSS] @ gradients + counts * pull
            curvatures = (
                self._curvatures(LOSS, polynomials[LOSS], point) + counts[..., None] * frame.penalty.curvature
            )
            uncertainty, meat = sandwich(scores, curvatures, inverse), scores.T @ scores

        findings = check_curvature(plan, curvature, floor)
        if MEAT in self.parts or len(others) > 4 * frame.d:
            findings += check_separation(plan, curvature / rows, meat / rows, floor / rows)
        if not settled and not findings:
            findings.append(Finding("no-convergence", "the workers' summed polynomials have no minimum"))
        if stiffening > STIFFEST and not findings:
            message = "some rows' fitted values lie far from where their site expanded the loss"
            findings.append(Finding("no-convergence", f"{message}; the outcome may be nearly separated"))
        if rows < 3 * frame.d:
            findings.append(
                Finding("too-few-signals", f"{rows:.0f} rows are too few for {frame.d} coefficients")
            )
        if clipped:
            findings.append(Finding("clipping", f"{clipped:.0f} signals were too large; set `mean_rows`"))
        details: dict[str, Any] = {"form": "local", "degree": self.settings.degrees[LOSS]}
        if uncertainty is not None and not findings:
            coarse = distance(frame.basis, noise, uncertainty.covariance - noise)
            bias = self._bias(moved, weight, max(float(level @ meat @ level), 1e-100))
            details["excess"] = float(np.hypot(coarse, bias))
            findings += check_excess(coarse, bias, self.advice)
        return Estimate(point, uncertainty, clipped / workers, findings, details)

    def _curvatures(self, part: int, polynomials: Floats, point: Floats) -> Floats:
        """(polynomials, d, d) in φ."""
        return self.parts[part].curvatures(polynomials, point * self.spreads) * np.outer(
            self.spreads, self.spreads
        )

    def _bias(self, moved: float, weight: float, variance: float) -> float:
        """The first term that the expansion leaves out, in standard errors.

        Over a move in eta of 1, higher derivatives equal the curvature for counts, and are less where the
        slope levels off. Where eta has the response's units, the move is one residual, and errors on its
        two sides mostly cancel.
        """
        loss = self.plan.frame.loss
        if loss.quadratic:
            return 0.0
        span = min((variance / weight) ** 0.5, loss.threshold) if loss.scaled else 1.0
        size = moved / span**2
        fraction = 1 / 6 if loss.scaled else 1 / 2 if loss.steepest else 1
        left_out = fraction * (size / 2 if self.settings.degrees[LOSS] == 2 else size**2 / 4)
        return float(left_out * span * weight / variance**0.5 * min(1, 3 / self.plan.frame.d) ** 0.5)


def _shifted(polynomials: Floats, by: Floats) -> Floats:
    """The coefficients in t of polynomials in t − by."""
    for lowest in range(len(polynomials) - 1):  # Horner's rule, in place
        for power in reversed(range(lowest, len(polynomials) - 1)):
            polynomials[power] -= by * polynomials[power + 1]
    return polynomials
