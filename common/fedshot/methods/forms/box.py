"""Smooth losses in a few coefficients: each worker sends a polynomial fitted to its loss over the search box.

The polynomial's gradient is fitted by least squares at fixed nodes. It is sent in a basis whose gradients are
orthonormal there, so that equal rounding costs each coefficient the same, and bits go to the largest.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats, Ints
from fedshot.errors import InputError
from fedshot.inference.diagnosis import check_curvature, check_excess
from fedshot.inference.uncertainty import distance, group_count, invert, sandwich
from fedshot.methods.forms import FLEET_BITS
from fedshot.methods.forms.monomials import monomial_count, monomials_of
from fedshot.methods.forms.row_count import RowCount
from fedshot.models.objective import Objectives
from fedshot.protocol.bits import Layout
from fedshot.protocol.estimator import Estimate, Estimator, Wave, require_bits, with_settings
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally, fixed_point
from fedshot.protocol.typical import row_reach, stand_in_rows, z_spreads
from fedshot.results.result import Finding
from fedshot.uplinks import Channel, Quantiser, Sampler

MOST_MONOMIALS = 500
HIGHEST_DEGREE = 10
EXPONENT_BITS = 3
FRACTION_BITS = 30
STAND_IN_ROWS = 2000
# Without a declared box, the answer is seldom near the edge of the default one, so nodes gather inside it.
NODE_DISTANCE = 0.45  # root mean square, from the middle
PRIVATE_REACH = 7.0  # in root mean squares of each coefficient


class Basis:
    """Polynomials of one degree, with gradients that are orthonormal at the nodes."""

    def __init__(self, nodes: Floats, degree: int) -> None:
        self.nodes, self.monomials = nodes, monomials_of(nodes.shape[1], degree)
        gradients = (
            np.concatenate([self.monomials.gradients(node)[1:].T for node in nodes]) / len(nodes) ** 0.5
        )
        orthonormal, triangle = np.linalg.qr(gradients)
        signs = np.sign(np.diag(triangle))
        self._projection = orthonormal * signs / len(nodes) ** 0.5
        self.to_monomials = np.pad(np.linalg.inv(triangle * signs[:, None]).T, ((0, 0), (1, 0)))

    def fit(self, objectives: Objectives) -> Floats:
        """(k, coefficients) for each worker's mean loss."""
        return np.asarray((self._at_nodes(objectives)[:, None] @ self._projection)[:, 0])

    def _at_nodes(self, objectives: Objectives) -> Floats:
        """(k, nodes · d) each worker's gradient at every node."""
        eta = objectives.z @ self.nodes.T + objectives.offset[..., None]
        gradients = objectives.loss.slope(eta, objectives.y[..., None]).mT @ objectives.z / objectives.n
        return np.asarray(gradients.reshape(len(eta), -1))

    def gradients(self, point: Floats) -> Floats:
        """(coefficients, d) the gradient of each polynomial of the basis."""
        return np.asarray(self.to_monomials @ self.monomials.gradients(point))

    def error(self, objectives: Objectives, points: Floats) -> Floats:
        """(points, d) how far the fitted mean gradient of these workers is from the true one."""
        mean = self._at_nodes(objectives).mean(axis=0) @ self._projection
        return np.array([mean @ self.gradients(p) - objectives.gradient(p).mean(axis=0) for p in points])


class Settings(Struct, frozen=True, tag_field="form", tag="box", forbid_unknown_fields=True):
    degree: Annotated[int, Meta(ge=2, le=HIGHEST_DEGREE)]
    nodes: Annotated[list[list[float]], Meta(min_length=1, max_length=2048)]
    scale: float  # coefficients are sent in this unit
    channel: Channel


class BoxPolynomial(Estimator):
    name = "surrogate"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        settings = msgspec.convert(plan.settings, Settings)
        if (
            not settings.channel.entries + 1
            == monomial_count(plan.frame.d, settings.degree)
            <= MOST_MONOMIALS
        ):
            raise ValueError("the channel does not match the polynomial's degree")
        self.basis = Basis(np.array([plan.vector(node) for node in settings.nodes]), settings.degree)
        self.channel, self.scale = settings.channel, settings.scale
        self.count = RowCount.for_ridge(plan.study)
        self.layout = Layout([self.count.size, *self.channel.sizes])

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return max(FLEET_BITS * draft.frame.d, 6 * monomial_count(draft.frame.d, 2))

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        study, d = draft.study, draft.frame.d
        if monomial_count(d, 2) > MOST_MONOMIALS:
            raise InputError(
                f'surrogate cannot fit {d} {study.family} coefficients from small workers; use "waves"'
            )
        bits = draft.bits - RowCount.for_ridge(study).bits
        if study.epsilon is None:
            require_bits(draft, draft.bits - bits + EXPONENT_BITS + monomial_count(d, 2) - 1)
        most = MOST_MONOMIALS if study.epsilon else min(MOST_MONOMIALS, (bits - EXPONENT_BITS) / 1.5)

        # The lowest degree whose error, on made-up rows, is well inside the sampling error.
        stand_in = _stand_in(draft)
        checks = _nodes(draft, 16, seed=1)
        spread = np.sqrt((stand_in.gradient(np.zeros(d)) ** 2).mean() / (study.workers or 1e6))
        for degree in range(2, HIGHEST_DEGREE + 1, 2):
            basis = Basis(_nodes(draft, 4 * monomial_count(d, degree) // d, seed=0), degree)
            error = np.sqrt((basis.error(stand_in, checks) ** 2).mean())
            if error < (3.0 if study.epsilon else 0.15) * spread or monomial_count(d, degree + 2) - 1 > most:
                break

        sizes = np.sqrt((basis.fit(stand_in) ** 2).mean(axis=0))
        scales = np.maximum(sizes / sizes.max(), 1e-6)
        channel: Channel
        if study.epsilon is None:
            share = (study.max_rows or np.inf) / study.mean_rows
            top = np.clip(4 * (row_reach(draft)[0] / z_spreads(draft)).max() * share, 30, 1000)
            channel = Quantiser.fitted(
                scales, bits, 1.0, float(top), EXPONENT_BITS + (bits > 4 * len(scales))
            )
        else:
            channel = Sampler.fitted(PRIVATE_REACH * scales, bits, study.epsilon)
        return with_settings(draft, Settings(degree, basis.nodes.tolist(), float(sizes.max()), channel))

    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        weight = 1.0 if self.plan.study.epsilon else objectives.n / self.plan.study.mean_rows
        codes = self.channel.encode(self.basis.fit(objectives) * (weight / self.scale), public)
        return np.column_stack([self.count.encode(objectives), codes])

    def tally(self, codes: Ints, public: Noise) -> Tally:
        received = self.channel.decode(codes[:, 1:], public)
        reach = (
            self.channel.reach(codes[:, 1:]) ** 2
            if isinstance(self.channel, Quantiser)
            else np.zeros(len(codes))
        )
        values = np.column_stack(
            [np.ones(len(codes)), self.count.decode(codes[:, 0]), received.clipped, reach, received.values]
        )
        return Tally.of(
            len(codes), public.groups(group_count(values.shape[1])), fixed_point(values, FRACTION_BITS)
        )

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        frame, basis, monomials = self.plan.frame, self.basis, self.basis.monomials
        sums = waves[0].tally.sums / 2.0**FRACTION_BITS
        workers, rows, clipped, reach = sums[:, :4].sum(axis=0)
        coefficients = sums[:, 4:] * self.scale
        polynomials = coefficients @ basis.to_monomials
        point, settled = monomials.minimise(
            polynomials.sum(axis=0), frame.penalty * rows, np.zeros(frame.d), limit=1
        )

        gradients = basis.gradients(point)
        scores = coefficients @ gradients + sums[:, 1, None] * frame.penalty.gradient(point)
        curvatures = (
            monomials.curvatures(polynomials, point) + sums[:, 1, None, None] * frame.penalty.curvature
        )
        inverse = invert(curvatures.sum(axis=0))
        uncertainty = sandwich(scores, curvatures, inverse)

        findings = (
            check_curvature(self.plan, curvatures.sum(axis=0))
            if settled
            else [
                Finding("no-convergence", "the workers' summed polynomials have no minimum in the search box")
            ]
        )
        details = {"form": "box", "degree": monomials.degree}
        if uncertainty is not None and not findings:
            noise = (
                inverse @ (gradients.T * self.channel.variances) @ gradients @ inverse * reach * self.scale**2
            )
            coarse = distance(frame.basis, noise, uncertainty.covariance - noise)
            bias = self._bias(point, coefficients.sum(axis=0), workers) @ inverse
            missed = distance(frame.basis, np.outer(bias, bias), uncertainty.covariance)
            details["excess"] = float(np.hypot(coarse, missed))
            findings += check_excess(coarse, missed, 'use method "waves", more `bits` or a smaller `radius`')
        return Estimate(point, uncertainty, max(clipped / workers, 0), findings, details)

    def _bias(self, point: Floats, coefficients: Floats, workers: float) -> Floats:
        """The error that the polynomial leaves in the summed gradient, judged in two ways."""
        made_up = workers * self.basis.error(_stand_in(self.plan), point[None])[0]
        d, degree = len(point), self.basis.monomials.degree
        if degree == 2:
            return np.asarray(made_up)
        # Real columns may have longer tails. Then the two highest degrees are large, and the next would be.
        low, high = (monomial_count(d, k) - 1 for k in (degree - 4, degree - 2))
        decay = np.linalg.norm(coefficients[high:]) / np.linalg.norm(coefficients[max(low, d) : high])
        following = min(float(decay), 1) * coefficients[high:] @ self.basis.gradients(point)[high:]
        return np.asarray(max(made_up, following, key=np.linalg.norm))


def _stand_in(plan: Plan) -> Objectives:
    n = round(plan.study.mean_rows)
    return plan.frame.objectives(stand_in_rows(plan.study, plan.model, max(50, STAND_IN_ROWS // n), n))


def _nodes(draft: Plan, count: int, seed: int) -> Floats:
    """At least `count` evenly spread points, in opposite pairs."""
    from scipy.special import ndtri  # only the analyst pays for these imports
    from scipy.stats.qmc import Sobol

    uniform = Sobol(draft.frame.d, seed=seed).random_base2(max(4, (count - 1).bit_length() - 1))
    spread = NODE_DISTANCE / draft.frame.d**0.5
    half = 2 * uniform - 1 if draft.study.box else np.clip(spread * ndtri(uniform), -1, 1)
    return np.round(np.concatenate([half, -half]), 4)
