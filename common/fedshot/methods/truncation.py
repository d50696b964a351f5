"""The bias of a loss that was expanded away from the answer: the size of the first term that was left out.

Let a row's eta at the answer lie t from where it was expanded, in units of the model's `bend_length`. A
quadratic then misses the row's slope by about ratio·curvature·t²/2, where the ratio is the model's third
derivative over its second. The miss has the same sign in every row, so it adds up as the rows, and the
standard error of the summed slope only as their square root. This is a rule of thumb, and not a bound.
"""

from fedshot.arrays import Floats
from fedshot.protocol.plan import Plan

# The miss falls mostly on the intercept and a few terms, so a root mean square over more of them dilutes it.
# Without this allowance, logistic and Poisson fleets end up to a tenth further off, and more are flagged.
COEFFICIENTS_AFFECTED = 3


def truncation_bias(
    plan: Plan,
    *,
    degree: int,
    third_derivative_ratio: float,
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
    missed_slope = third_derivative_ratio * row_curvature * length * left_out
    dilution: float = min(1, COEFFICIENTS_AFFECTED / plan.d) ** 0.5
    signal_to_noise: float = (rows / slope_variance) ** 0.5
    return missed_slope * signal_to_noise * dilution
