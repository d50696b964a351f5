"""A row's loss as a quadratic in eta, when the eta of the final answer is known only roughly.

Taylor's expansion at a guess is off by the squared error of the guess, with the same sign for every worker.
Fitting the slope over the range where eta may end removes that bias, as in assumed-density filtering.
"""

import numpy as np

from fedshot.arrays import Floats
from fedshot.losses import Loss

WIDEST = 1.5  # spread in eta; beyond it no quadratic is near a loss
NARROWEST = 1e-4


def fit_slope(
    loss: Loss, eta: Floats, y: Floats, variance: Floats, dispersion: float
) -> tuple[Floats, Floats]:
    """The slope at eta and the curvature, where eta has this variance before the row's own label is seen."""
    precision = dispersion / np.clip(variance, NARROWEST**2, WIDEST**2)
    likely = eta
    for _ in range(2):
        curvature = loss.safe_curvature(likely, y) + precision
        likely = likely - np.clip((loss.slope(likely, y) + precision * (likely - eta)) / curvature, -1, 1)
    spread = np.sqrt(dispersion / curvature)
    below, above = loss.slope(likely - spread, y), loss.slope(likely + spread, y)
    curvature = np.maximum(above - below, 0) / (2 * spread)
    return (above + below) / 2 + curvature * (eta - likely), curvature
