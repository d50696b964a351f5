"""Any loss in a fleet with one plan: each worker sends a polynomial fitted to its loss over the search box.

The polynomial's gradient is fitted to the worker's by least squares, at nodes that the plan lists. The fit is
linear in the loss, so the sum of the workers' polynomials is the polynomial of the pooled loss. The
aggregator minimises it. The number of monomials grows as d^degree, so this is accurate only for small d.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.inference.advice import next_round
from fedshot.methods.budget import FLEET_BITS, SIZE_BITS
from fedshot.methods.polynomials import Polynomial, monomial_count, monomials_of
from fedshot.methods.row_count import counted_rows, measure_rows, rows_by_group, rows_for_ridge
from fedshot.models.newton import Region, minimise
from fedshot.models.objective import Objective
from fedshot.models.quadratic import at_least, noise_floor
from fedshot.protocol.blocks import Block, Magnitude, Measurements, Vector
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, Finding, GroupScores, Solution
from fedshot.protocol.statistic import Choices, Statistic
from fedshot.protocol.sums import Sums
from fedshot.protocol.typical import largest_z, stand_ins, tail_factor, vague_columns
from fedshot.protocol.uplink import Uplink

MOST_MONOMIALS, HIGHEST_DEGREE = 500, 10  # these bound a worker's time
STAND_IN_ROWS = 2000

# The tuned ones. "Synthetic problems" in docs/methods.md measures what they reach.
# How far nodes lie from the middle of the box, as a root mean square. Nearer nodes fit a usual answer better,
# and an extreme one worse. A declared `box` is covered evenly instead.
NODE_DISTANCE = 0.45
# The degree rises until its error is this share of the sampling error. Privacy noise is far larger than that
# error, and grows with each coefficient, so a private study stops sooner.
TOLERANCE, PRIVATE_TOLERANCE = 0.15, 3.0
# A higher degree must leave each coefficient this many bits, or rounding costs more than the degree gains.
HIGHER_DEGREE_BITS = 1.5
# Times the guesses at the polynomial's error, which bound nothing. At a kink a series converges slowly.
SAFETY, SAFETY_AT_A_KINK = 3.0, 8.0
UNKNOWN_CLIPPING = 0.1  # the standard error of the share of signals that were clipped
# Sizes of a worker's coefficients, in typical ones: where privacy clips them, and where rounding may.
CUTOFF, LARGEST = 7.0, (30.0, 1000.0)


class Settings(Struct, frozen=True, kw_only=True):
    degree: Annotated[int, Meta(ge=2, le=HIGHEST_DEGREE)]
    nodes: Annotated[list[list[float]], Meta(min_length=1, max_length=2048)]
    scale: float  # coefficients are sent in this unit


class OrthonormalPolynomials:
    """Combinations of monomials whose gradients are orthonormal at the nodes.

    An error of one size in any coefficient then costs the same, so bits can simply go to the largest.
    """

    def __init__(self, nodes: Floats, degree: int) -> None:
        self.nodes, self.monomials = nodes, monomials_of(nodes.shape[1], degree)
        # A constant has no gradient.
        at_nodes = self.monomials.gradients(nodes).reshape(nodes.size, -1)[:, 1:]
        orthonormal, triangle = np.linalg.qr(at_nodes / len(nodes) ** 0.5)
        signs = np.sign(np.diag(triangle))  # makes the decomposition unique, and so the same on every machine
        self._projection = orthonormal * signs / len(nodes) ** 0.5
        self.as_monomials = np.pad(np.linalg.inv(triangle * signs[:, None]).T, ((0, 0), (1, 0)))

    def fit(self, objective: Objective) -> Floats:
        """(k, coefficients) for each worker's mean loss."""
        gradients = objective.gradients_at(self.nodes).reshape(objective.workers, 1, -1)
        return np.asarray((gradients @ self._projection)[:, 0])

    def error(self, objective: Objective, points: Floats) -> Floats:
        """(points, d) the fitted mean gradient of these workers, less the true one."""
        coefficients = objective.gradients_at(self.nodes).mean(axis=0).ravel() @ self._projection
        fitted = self.monomials.gradients(points) @ (coefficients @ self.as_monomials)
        return np.asarray(fitted - objective.gradients_at(points).mean(axis=0))


def _blocks(plan: Plan, degree: int) -> list[Block]:
    entries = monomial_count(plan.d, degree) - 1
    fewest_bits = SIZE_BITS + math.ceil(entries * (1 if degree == 2 else HIGHER_DEGREE_BITS))
    polynomial = Vector(name="polynomial", key="channel", entries=entries, fewest_bits=fewest_bits)
    return [*rows_for_ridge(plan.study), polynomial]


class BoxPolynomial(Statistic):
    settings: Settings

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        if monomial_count(plan.d, settings.degree) > MOST_MONOMIALS:
            raise ValueError(f"a polynomial is limited to {MOST_MONOMIALS} terms")
        self.basis = OrthonormalPolynomials(np.array([*map(plan.vector, settings.nodes)]), settings.degree)
        self.blocks = _blocks(plan, settings.degree)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        """The fleet's usual budget, or six bits for each term of a quadratic if that is more."""
        return max(FLEET_BITS * draft.d, 6 * monomial_count(draft.d, 2))

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        study, workers = draft.study, _stand_ins(draft)
        if monomial_count(draft.d, 2) > MOST_MONOMIALS:
            raise InputError(
                f'surrogate cannot fit {draft.d} {study.family} coefficients from small workers; use "waves"'
            )
        basis = _lowest_accurate_degree(draft, uplink, workers)
        sizes = _root_mean_square(basis.fit(workers), axis=0)
        most_rows = (study.max_rows or math.inf) / study.mean_rows
        magnitude = Magnitude(
            scales=np.maximum(sizes / sizes.max(), 1e-6),
            smallest=1.0,
            largest=float(np.clip(4 * largest_z(draft) * most_rows, *LARGEST)),
            cutoff=CUTOFF,
        )
        settings = Settings(
            degree=basis.monomials.degree, nodes=basis.nodes.tolist(), scale=float(sizes.max())
        )
        return Choices(settings, {"polynomial": magnitude})

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        # The pooled fit weights rows equally. A private signal is bounded, so then workers count equally.
        weight = 1.0 if self.plan.study.epsilon else objective.rows / self.plan.study.mean_rows
        polynomial = self.basis.fit(objective) * (weight / self.settings.scale)
        return {**measure_rows(objective, self.blocks), "polynomial": polynomial}

    def solve(self, waves: Sequence[Wave]) -> Solution:
        plan, monomials, sums = self.plan, self.basis.monomials, waves[0].sums()
        group_rows, unit = rows_by_group(sums, plan.study), self.settings.scale * plan.study.mean_rows
        rows, coefficients, variances = (
            group_rows.sum(),
            sums["polynomial"] * unit,
            sums.variances["polynomial"] * unit**2,
        )
        mean_loss = Polynomial(monomials, coefficients.sum(axis=0) @ self.basis.as_monomials / rows)
        [point], [converged] = minimise(
            mean_loss, plan.penalty, np.zeros((1, plan.d)), region=Region(low=-1, high=1)
        )

        each = monomials.derivatives(self.basis.as_monomials, point)  # of each polynomial of the basis
        scores = coefficients @ each.gradient + np.outer(group_rows, plan.penalty.gradient(point))
        curvatures = np.tensordot(coefficients, each.curvature, 1)
        curvatures += np.multiply.outer(group_rows, plan.penalty.curvature)
        solution = Solution(
            point=point,
            converged=bool(converged),
            confined=True,
            rows=float(rows),
            counted_rows=counted_rows(sums),
            curvature=curvatures.sum(axis=0),
            curvature_floor=noise_floor(plan.d, np.tensordot(variances, each.curvature**2, 1).mean()),
            scores=GroupScores(scores, curvatures),
            added_noise=(each.gradient.T * variances) @ each.gradient,
            clipping=Clipping(
                share=sums.clipped["polynomial"] / sums.workers,
                std_error=sums.clipped_std_error / sums.workers,
                expected=True,
            ),
            caveats=_caveats(plan, sums),
            details={"degree": monomials.degree},
        )
        # Two guesses at the error in the summed gradient.
        on_made_up_rows = rows * self.basis.error(_stand_ins(plan), point[None])[0]
        next_degree = self._next_degree(coefficients.sum(axis=0))
        safety = (SAFETY if plan.model.smooth else SAFETY_AT_A_KINK) * tail_factor(plan)
        guesses = safety * np.array([on_made_up_rows, next_degree @ each.gradient])
        bend = np.tensordot(next_degree, each.curvature, 1)
        return replace(
            solution,
            approximation=guesses.T @ guesses,
            curvature_error=at_least(bend, 0) + at_least(-bend, 0),
        )

    def _next_degree(self, coefficients: Floats) -> Floats:
        """Coefficients of about the size of those left out. Real columns may have longer tails than made-up
        ones, and then the series converges slowly.

        So the next two degrees are taken to be smaller than the last two, as those are than the two before.
        """
        d, degree, left_out = self.plan.d, self.settings.degree, np.zeros_like(coefficients)
        if degree > 2:
            previous, last = (monomial_count(d, max(degree - down, 1)) - 1 for down in (4, 2))
            decay = np.linalg.norm(coefficients[last:]) / np.linalg.norm(coefficients[previous:last])
            left_out[last:] = min(float(decay), 1) * coefficients[last:]
        return left_out


def _caveats(plan: Plan, sums: Sums) -> list[Finding]:
    """The polynomial's degree and range were chosen on made-up rows. Here nothing shows that they suit."""
    if sums.clipped_std_error > UNKNOWN_CLIPPING * sums.workers:
        return [Finding("too-few-signals", "privacy noise hides how many signals were clipped")]
    if not plan.model.smooth and plan.study.box is None and vague_columns(plan.study):
        message = "the rows may fill little of the study's ranges, and no polynomial then follows the kink"
        return [Finding("poor-fit", f"{message}; {next_round(plan)}")]
    return []


def _lowest_accurate_degree(draft: Plan, uplink: type[Uplink], workers: Objective) -> OrthonormalPolynomials:
    """Or the highest that fits. Degrees are even, since an odd polynomial has no minimum."""
    d, checks = draft.d, _nodes(draft, 16, seed=1)
    expected_workers = draft.study.workers or 1e6
    sampling_error = _root_mean_square(workers.gradient(np.zeros(d))) / expected_workers**0.5
    allowed = (PRIVATE_TOLERANCE if draft.study.epsilon else TOLERANCE) * sampling_error
    for degree in range(2, HIGHEST_DEGREE + 1, 2):
        # A node gives d equations, and there are four equations for each coefficient.
        basis = OrthonormalPolynomials(_nodes(draft, 4 * monomial_count(d, degree) // d, seed=0), degree)
        higher_fits = monomial_count(d, degree + 2) <= MOST_MONOMIALS and (
            uplink.fewest_bits(_blocks(draft, degree + 2)) <= draft.bits
        )
        if not higher_fits or _root_mean_square(basis.error(workers, checks)) < allowed:
            break
    return basis


def _stand_ins(plan: Plan) -> Objective:
    rows = round(plan.study.mean_rows)
    return stand_ins(plan, workers=max(50, STAND_IN_ROWS // rows), rows=rows)


def _nodes(draft: Plan, count: int, seed: int) -> Floats:
    """At least `count` evenly spread points, in opposite pairs."""
    from scipy.special import ndtri  # only the analyst pays for these imports
    from scipy.stats.qmc import Sobol

    uniform = Sobol(draft.d, seed=seed).random_base2(max(4, (count - 1).bit_length() - 1))
    normal = np.clip(NODE_DISTANCE / draft.d**0.5 * ndtri(uniform), -1, 1)
    half = 2 * uniform - 1 if draft.study.box else normal
    return np.round(np.concatenate([half, -half]), 4)


def _root_mean_square(values: Floats, axis: int | None = None) -> Floats:
    return np.asarray(np.sqrt((values**2).mean(axis=axis)))
