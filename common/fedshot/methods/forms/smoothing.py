"""A row's loss as a quadratic in eta, when the eta of the final answer is known only roughly.

Taylor's expansion at a guess is off by the squared error of the guess, with the same sign for every worker.
Fitting the slope over the range where eta may end removes that bias, as in assumed-density filtering.
"""

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.losses import Loss

WIDEST = 1.5  # spread in eta; beyond it no quadratic is near a loss
NARROWEST = 1e-4
MOST_STEPS, SETTLED = 100, 0.2


def fit_slope(
    loss: Loss, eta: Floats, y: Floats, variance: Floats, dispersion: float
) -> tuple[Floats, Floats]:
    """The slope at eta and the curvature, where eta has this variance before the row's own label is seen."""
    precision = dispersion / np.maximum(variance, NARROWEST**2)
    likely = _likeliest(loss, eta.ravel(), y.ravel(), precision.ravel()).reshape(eta.shape)
    spread = np.minimum(np.sqrt(dispersion / (loss.safe_curvature(likely, y) + precision)), WIDEST)
    below, above = loss.slope(likely - spread, y), loss.slope(likely + spread, y)
    curvature = np.maximum(above - below, 0) / (2 * spread)
    return (above + below) / 2 + curvature * (eta - likely), curvature


def _likeliest(loss: Loss, eta: Floats, y: Floats, precision: Floats) -> Floats:
    """Each row's eta once its own label is seen.

    This matters for a row with an extreme column. A rough centre can predict a count of millions for it, and
    a quadratic taken there would outweigh the whole fleet.
    """
    likely, rows = eta.copy(), np.arange(len(eta))
    for _ in range(MOST_STEPS):
        here, label, pull = likely[rows], y[rows], precision[rows]
        step = (loss.slope(here, label) + pull * (here - eta[rows])) / (
            loss.safe_curvature(here, label) + pull
        )
        likely[rows] = here - np.clip(step, -1, 1)
        rows = rows[np.abs(step) > SETTLED]
        if not len(rows):
            break
    return likely
