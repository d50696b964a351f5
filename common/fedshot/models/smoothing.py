"""A row's loss as a quadratic in eta, when the final answer's eta is known only roughly.

Taylor's expansion at a guess misses the slope by about half the third derivative times the guess's squared
error. That has the same sign for every worker, so no number of workers averages it away. A straight line
through the slope at two points, one standard deviation to each side of where eta will probably end, is right
on average. This is the idea of assumed-density filtering.
"""

from typing import TYPE_CHECKING

import numpy as np

from fedshot.arrays import Floats

if TYPE_CHECKING:
    from fedshot.models.loss import Loss

# Limits on the standard deviation of eta. Over a wider span no quadratic is near the loss, and over a
# narrower one the difference of two slopes is rounding error.
WIDEST_SPREAD, NARROWEST_SPREAD = 1.5, 1e-6
# The posterior mode only places the two points, so its search stops at a step this short.
MODE_TOLERANCE, MOST_STEPS = 0.2, 100


def smoothed_derivatives(
    loss: "Loss", eta: Floats, y: Floats, eta_variance: Floats, row_dispersion: float
) -> tuple[Floats, Floats]:
    """The line's height at eta, and its incline. They stand in for the loss's slope and curvature."""
    prior_precision = row_dispersion / np.maximum(eta_variance, NARROWEST_SPREAD**2)
    mode = _posterior_mode(loss, eta.ravel(), y.ravel(), prior_precision.ravel()).reshape(eta.shape)
    spread = np.sqrt(row_dispersion / (loss.safe_curvature(mode, y) + prior_precision))
    spread = np.minimum(spread, WIDEST_SPREAD)
    below, above = loss.slope(mode - spread, y), loss.slope(mode + spread, y)
    curvature = np.maximum(above - below, 0) / (2 * spread)
    return (above + below) / 2 + curvature * (eta - mode), curvature


def _posterior_mode(loss: "Loss", eta: Floats, y: Floats, prior_precision: Floats) -> Floats:
    """Where each row's eta will probably end, given the guess as a normal prior and the row's own label.

    This matters for a row with an extreme column. A rough centre can predict a count of millions for it, and
    a quadratic taken there would outweigh the whole fleet. Nearly every row needs one step.
    """
    mode, rows = eta.copy(), np.arange(len(eta))
    for _ in range(MOST_STEPS):
        here, label, precision = mode[rows], y[rows], prior_precision[rows]
        slope = loss.slope(here, label) + precision * (here - eta[rows])
        step = slope / (loss.safe_curvature(here, label) + precision)
        mode[rows] = here - np.clip(step, -1, 1)
        rows = rows[np.abs(step) > MODE_TOLERANCE]
        if not len(rows):
            break
    return mode
