"""A quadratic loss in a fleet: each worker sends its whole loss, and only rounding adds any error.

The loss is ‖A·φ − b‖²/2. The block is the Gram matrix of [A, b], whose sum holds the normal equations
AᵀA·φ = Aᵀb. For least squares, A is the design matrix z and b is the label less the offset.
"""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats
from fedshot.methods.budget import FLEET_BITS, SIZE_BITS, has_few_workers
from fedshot.methods.row_count import counted_rows, measure_rows, rows_by_group, rows_for_ridge
from fedshot.models.objective import Objective
from fedshot.models.quadratic import invert
from fedshot.protocol.blocks import Gram, Magnitude, Measurements, integer_bits
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, GroupScores, Solution
from fedshot.protocol.statistic import Choices, Statistic
from fedshot.protocol.triangles import triangle_entries
from fedshot.protocol.typical import (
    intercept_direction,
    largest_residual,
    largest_z,
    vague_columns,
    z_spreads,
)
from fedshot.protocol.uplink import Uplink

STREAM = 11
ONE_ROW_BITS = 8  # for each number: from here on, rounding is lost in a one-row worker's sampling error
# Sizes of a worker's factor, in typical ones. A wider range wastes bits, and a narrower one clips.
SMALLEST, LARGEST = 0.7, 1000.0
# The weakest curvature over the strongest that a budget must resolve, however many columns there are. It is
# far smaller where the rows may fill little of the study's ranges.
WEAKEST_DIRECTION, RANGES_ONLY = 0.002, 0.1


class Settings(Struct, frozen=True):
    spreads: list[float]  # of z's columns


def fine_bits(draft: Plan) -> int:
    """The budget from which rounding hardly matters. n rows make a worker's own answer √n times as sharp."""
    entry_bits = ONE_ROW_BITS + math.log2(draft.study.mean_rows) / 2
    return int(_entries(draft) * entry_bits) + SIZE_BITS + integer_bits(rows_for_ridge(draft.study))


def _fewest_bits(plan: Plan) -> int:
    """With fewer, rounding is likely to hide the weakest curvature, as if terms were collinear.

    An entry of w bits errs with a variance of about 4⁻ʷ. A column of the factor has several, whose sum is
    known and taken off. What is left is the scatter of that sum, which falls as the root of the number of
    workers.
    """
    weakest = max(plan.d**-3, WEAKEST_DIRECTION) * (RANGES_ONLY if vague_columns(plan.study) else 1)
    scatter = min(plan.d, plan.study.max_rows or plan.d) * 5 / (plan.study.workers or math.inf) ** 0.5
    width = math.log(max(scatter / weakest, 4), 4)
    return 2 + int(width * _entries(plan))


def _entries(plan: Plan) -> int:
    return triangle_entries(plan.d + 1, rank=min(plan.d, plan.study.max_rows or plan.d))


class ExactQuadratic(Statistic):
    needs_additive_loss = False

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        # Dividing by these makes each column of a typical worker's [A, b] about 1 long.
        self.lengths = np.append(plan.vector(settings.spreads, positive=True), 1) * plan.study.mean_rows**0.5
        equations = Gram(
            name="equations",
            key="quantiser",
            stream=STREAM,
            columns=plan.d + 1,
            d=plan.d,  # bᵀb moves no minimiser
            sketchable=False,  # a sketch would disturb the gradient, and not only the curvature
            fewest_bits=_fewest_bits(plan),
        )
        self.blocks = [*rows_for_ridge(plan.study), equations]

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        """Up to three times the fine budget, as a margin for collinear columns and small residuals."""
        most = 3 * fine_bits(draft)
        return most if has_few_workers(draft) else max(fine_bits(draft), min(FLEET_BITS * draft.d, most))

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        # No worker within the declared ranges passes this, even if it has grown to twice `max_rows`.
        most_rows = 2 * (draft.study.max_rows or math.inf) / draft.study.mean_rows
        largest = min(LARGEST, max(largest_z(draft), largest_residual(draft), 1) * most_rows**0.5)
        magnitude = Magnitude(smallest=SMALLEST, largest=largest)
        return Choices(Settings(spreads=z_spreads(draft).tolist()), {"equations": magnitude})

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        expansion = objective.expand(np.zeros(self.plan.d))
        a_and_b = np.concatenate(
            [expansion.curvature_factor(), expansion.working_residuals[..., None]], axis=2
        )
        a_and_b /= self.lengths
        return {**measure_rows(objective, self.blocks), "equations": a_and_b}

    def solve(self, waves: Sequence[Wave]) -> Solution:
        sums, penalty, lengths = waves[0].sums(), self.plan.penalty, self.lengths
        rows, noise = rows_by_group(sums, self.plan.study), sums.gram_noise["equations"]
        equations = sums["equations"] * np.outer(lengths, lengths)
        a_a, a_b = equations[:, :-1, :-1], equations[:, :-1, -1]
        curvatures = a_a + np.multiply.outer(rows, penalty.curvature)
        gradients_at_zero = np.outer(rows, penalty.slope) - a_b

        curvature, floor = curvatures.sum(axis=0), float((noise.floor * lengths**2)[:-1].max())
        point = -invert(curvature, floor) @ gradients_at_zero.sum(axis=0)
        # The gradient is the Gram matrix times (φ, -1), without its last entry.
        gradient_noise = noise.of_product(lengths * np.append(point, -1)) * np.outer(lengths, lengths)
        scores = GroupScores(gradients_at_zero + curvatures @ point, curvatures)
        growth = self._growth(a_a.sum(axis=0), sums.workers)
        return Solution(
            point=point,
            rows=float(rows.sum()) * growth,
            counted_rows=counted_rows(sums),
            curvature=curvature,
            curvature_floor=floor,
            scores=scores,
            added_noise=gradient_noise[:-1, :-1] + (1 - 1 / growth) * scores.covariance,
            clipping=Clipping(share=sums.clipped["equations"] / sums.workers),
            details={"degree": 2},
        )

    def _growth(self, a_a: Floats, workers: float) -> float:
        """How many times more rows the workers hold than their signals have room for, or 1.

        A `max_rows` below d saves bits. Any further rows are then sketched into that many, which multiplies
        the gradient's variance by this number. The curvature along the intercept counts the rows.
        """
        max_rows, intercept = self.plan.study.max_rows, intercept_direction(self.plan)
        if max_rows is None or max_rows >= self.plan.d or not any(self.plan.formula.is_intercept):
            return 1.0
        return max(float(intercept @ a_a @ intercept) / (workers * max_rows), 1.0)
