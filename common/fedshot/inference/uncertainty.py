"""Standard errors by the sandwich formula: covariance = H⁻¹·(Σ score·scoreᵀ)·H⁻¹, where H is the curvature.

Scores by group give errors that are clustered by worker, and that include any noise in the signals. Scores by
row give errors that are robust by row (HC0), to which the known noise is added.
"""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import GroupScores, RowScores, Solution


@dataclass(frozen=True)
class Uncertainty:
    covariance: Floats  # (d, d) of the point, in φ
    freedom: float  # degrees of freedom, for intervals


def uncertainty_of(solution: Solution) -> Uncertainty | None:
    """None where there is nothing to compare, or noise hides every direction."""
    inverse, scores = solution.inverse_curvature, solution.scores
    match scores:
        case GroupScores() if len(scores.values) > 1 and inverse.any():
            meat, freedom = scores.covariance, len(scores.values) - 1.0
        case RowScores() if inverse.any() and solution.added_noise is not None:
            meat, freedom = scores.covariance + solution.added_noise, max(solution.rows - len(inverse), 1.0)
        case _:
            return None
    return Uncertainty(inverse @ meat @ inverse + solution.extra_covariance, freedom)


def std_errors(plan: Plan, uncertainty: Uncertainty) -> Floats:
    """In the table's units."""
    return np.sqrt(plan.coordinates.variances(uncertainty.covariance))


def leave_one_out_moves(solution: Solution, scores: GroupScores) -> Floats:
    """(groups, d) one Newton step after each group is left out: (H − its curvature)⁻¹·its score."""
    inverse = solution.inverse_curvature
    moves = scores.values @ inverse
    if scores.curvatures is None:
        return moves
    # The margin keeps this solvable when one group alone informs a direction.
    remaining = (1 + 1e-9) * np.eye(len(inverse)) - inverse @ scores.curvatures
    return np.asarray(np.linalg.solve(remaining, moves[..., None])[..., 0])
