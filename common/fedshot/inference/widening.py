"""The intervals, with all the error that the method added, and how much wider they are than a pooled fit's.

The pooled fit's variance is the sandwich's, less the noise that the method added. Where that noise is the
larger part, or is not known, the difference says nothing. The variance is then the one that the model
implies, dispersion·H⁻¹, which is rough: it knows nothing of clustering, or of counts that vary more than
Poisson's.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedshot.arrays import Floats
from fedshot.inference.uncertainty import Uncertainty
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import GroupScores, Solution
from fedshot.study.standardise import null_coefficients

# A study declares the response's spread to two digits, so it cannot show a smaller 1 − R².
SMALLEST_DISPERSION = 0.02
# Noise of a third of a standard error widens an interval by only 5%, and yet can move a coefficient by a
# whole one. So slight noise counts four times over, until that has added this share to the pooled variance.
NOISE_MARGIN, LARGEST_MARGIN = 3.0, 0.16
# The pull of a worker outside the ranges beside a typical worker's, of its one row beside a typical row's,
# and of such a worker beside the strongest that answered.
OUTLYING_WORKER, OUTLYING_ROW, FURTHER_OUT = 2.0, 4.0, 1.5


class Widened(NamedTuple):
    uncertainty: Uncertainty
    widening: float  # of the interval that is widened most
    noise: float  # in the pooled fit's standard errors, of the coefficient that has most
    bias: float  # the same for the bound on the bias, in the standard errors that it widens
    pull: float  # and for the workers who abstained or were clipped


@np.errstate(over="ignore", invalid="ignore")  # an infinite bound is only compared with a limit
def widen(plan: Plan, solution: Solution, sandwich: Uncertainty, workers: int, outside: float) -> Widened:
    """`outside` counts the workers whose pull on the fit is missing from it."""
    variances, inverse = plan.coordinates.variances, solution.inverse_curvature
    total = np.maximum(variances(sandwich.covariance), 1e-300)
    pooled = _pooled_variances(plan, solution, total)
    is_slight = pooled > total / 2
    margins = is_slight * np.minimum(NOISE_MARGIN * (total - pooled), LARGEST_MARGIN * pooled)
    pulls = outside**2 * _outlier_shares(plan, solution, workers) * pooled if outside else 0 * pooled

    # The errors grow where the curvature may be overstated, as one that barely clears its noise probably is.
    stretch = np.eye(plan.d) + np.dot(inverse, solution.curvature_error)
    stretch += np.linalg.matrix_power(solution.curvature_floor * inverse, 3) / 2
    bias = np.dot(inverse, np.dot(solution.approximation, inverse))
    covariance = stretch @ sandwich.covariance @ stretch.T + bias

    # Each coefficient keeps at least the sandwich's variance. Its correlations stay as they are.
    wanted = np.maximum(variances(covariance), total) + margins + pulls
    scales = np.sqrt(wanted / np.maximum(variances(covariance), 1e-300))
    rescale = np.linalg.solve(plan.coordinates.basis, scales[:, None] * plan.coordinates.basis)
    return Widened(
        uncertainty=replace(sandwich, covariance=rescale @ covariance @ rescale.T),
        widening=max(_largest(wanted / pooled), 1.0),
        noise=_largest(total / pooled - 1),
        bias=_largest(variances(bias) / total),
        pull=_largest(pulls / total),
    )


def _pooled_variances(plan: Plan, solution: Solution, total: Floats) -> Floats:
    """(d,) from the sandwich's, as the top of this file says."""
    variances, inverse = plan.coordinates.variances, solution.inverse_curvature
    pooled = np.minimum(_row_dispersion(plan, solution) * variances(inverse), total / 2)
    if solution.added_noise is not None:
        added = variances(inverse @ solution.added_noise @ inverse + solution.extra_covariance)
        pooled = np.where(added <= total / 2, total - added, pooled)
    return np.asarray(np.maximum(pooled, 1e-300))


def _outlier_shares(plan: Plan, solution: Solution, workers: int) -> Floats:
    """(d,) the share of each coefficient's variance that one worker outside the ranges could have held.

    It is further out than any that answered, so this grows with the largest share that one of those holds.
    """
    shares = np.full(plan.d, (OUTLYING_WORKER**2 + OUTLYING_ROW**2 / plan.study.mean_rows) / workers)
    if isinstance(solution.scores, GroupScores):
        squares = (solution.scores.values @ solution.inverse_curvature @ plan.coordinates.basis.T) ** 2
        by_chance = 2 * np.log(len(squares)) / len(squares)  # the largest of so many normal ones
        largest = squares.max(axis=0) / (squares.sum(axis=0) + 1e-300)
        shares += FURTHER_OUT**2 * np.maximum(largest - by_chance, 0)
    return shares


def _largest(ratios_of_variances: Floats) -> float:
    return float(np.sqrt(np.clip(np.nan_to_num(ratios_of_variances, nan=np.inf).max(), 0, 1e100)))


def _row_dispersion(plan: Plan, solution: Solution) -> float:
    """It is 1 for a likelihood. In the response's own units it is 1 − R², since those make its variance 1."""
    if not plan.model.scaled:
        return 1.0
    fitted = solution.point - plan.coordinates.point(null_coefficients(plan.study, plan.formula))
    return max(1 - float(fitted @ solution.curvature @ fitted) / solution.rows, SMALLEST_DISPERSION)
