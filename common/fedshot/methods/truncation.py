"""The bias of a loss that was expanded away from the answer: the size of the first term that was left out.

Let a row's eta at the answer lie t from where it was expanded, in units of the model's `bend_length`. A
quadratic then misses the row's slope by about ratio·curvature·t²/2, where the ratio is the model's third
derivative over its second. The miss has the same sign in every row, so it adds up as the rows, and the
standard error of the summed slope only as their square root. This is a rule of thumb, and not a bound.
"""

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.quadratic import NEGLIGIBLE
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import intercept_direction
from fedshot.study.declared import term_ranges


def truncation_bias(
    plan: Plan,
    *,
    degree: int,
    rows: float,
    mean_square_move: Floats | float,
    row_curvature: float,
    slope_variance: float,
) -> Floats | float:
    """In the standard errors of a fit on so many rows. The last three are means over rows, in eta.

    A quartic misses by the fourth power of the move. Its factor of 1/4 is Taylor's 1/24, times 3 for the
    fourth moment of a normal move, times 2 as a margin.
    """
    length = plan.model.bend_length(residual_spread=(slope_variance / row_curvature) ** 0.5)
    t_squared = mean_square_move / length**2
    left_out = t_squared / 2 if degree == 2 else t_squared**2 / 4
    missed_slope = plan.model.third_derivative_ratio(row_curvature) * row_curvature * length * left_out
    signal_to_noise: float = (rows / slope_variance) ** 0.5
    return missed_slope * signal_to_noise


def moved_in_columns(plan: Plan, curvatures: Floats, shifts: Floats) -> Floats:
    """(d, d) the part of Σ w·t²·z·zᵀ that comes from the rows of one level moving further than the others.

    For each group, `curvatures` has Σ w·z·zᵀ and `shifts` has Σ w·t·z, where w is a row's curvature. A column
    that is never negative picks out some rows, and these sums give their mean move.
    """
    lows, highs = term_ranges(plan.study, plan.formula)
    picks_rows = (lows >= 0) & (highs > 0)
    # z·column is that term's value, as a share of its highest.
    columns = np.linalg.inv(plan.coordinates.basis)[:, picks_rows] * plan.unit / highs[picks_rows]
    intercept = intercept_direction(plan)
    picked = curvatures @ columns  # (groups, d, terms)
    weights, squares = intercept @ picked, (picked * columns).sum(axis=1)
    weights = np.maximum(weights, squares)  # as it must be, but for noise
    has_rows = squares > NEGLIGIBLE * np.abs(squares).sum(axis=0)
    mean_moves = shifts @ intercept / np.maximum(curvatures @ intercept @ intercept, 1e-100)
    moves = shifts @ columns / np.where(has_rows, weights, np.inf) - mean_moves[:, None]
    moved: Floats = np.einsum(
        "git,gt,gjt->ij", picked, moves**2 / np.where(has_rows, squares, np.inf), picked, optimize=True
    )
    return moved
