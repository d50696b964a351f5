"""Standard errors from the differences between groups of workers. They cost no bits."""

import numpy as np

from fedshot.arrays import Bools, Floats
from fedshot.protocol.estimator import Uncertainty
from fedshot.protocol.tally import MAX_GROUPS

FLAT = 1e-11  # a curvature this far below the largest is rounding error


def group_count(columns: int) -> int:
    """Enough groups for standard errors good to 2%, or fewer where each group's sums are large."""
    return min(MAX_GROUPS, max(64, 2**20 // columns))


def spectrum(curvature: Floats, floor: float) -> tuple[Floats, Floats, Bools]:
    """Eigenvalues, their directions, and which of them stand above the floor and rounding error."""
    strengths, directions = np.linalg.eigh(curvature)
    return strengths, directions, strengths > max(floor, FLAT * strengths[-1], 0)


def at_least(curvature: Floats, floor: float) -> Floats:
    """The curvature, raised to the floor in each direction where it is less."""
    strengths, directions = np.linalg.eigh(curvature)
    return np.asarray((directions * np.maximum(strengths, floor)) @ directions.T)


def invert(curvature: Floats, floor: float = 0.0) -> Floats:
    """The inverse on directions whose curvature is above the floor. The data say nothing of the others."""
    strengths, directions, kept = spectrum(curvature, floor)
    return np.asarray((directions[:, kept] / strengths[kept]) @ directions[:, kept].T)


def sandwich(scores: Floats, curvatures: Floats, inverse: Floats | None = None) -> Uncertainty | None:
    """From each group's (groups, d) gradient at the estimate and its (groups, d, d) curvature."""
    groups, d = scores.shape
    if groups < 2:
        return None
    if inverse is None:
        inverse = np.linalg.pinv(curvatures.sum(axis=0))
    moves = scores @ inverse.T
    # The margin keeps this solvable when one group alone informs a direction.
    shifts = np.linalg.solve((1 + 1e-9) * np.eye(d) - inverse @ curvatures, moves[..., None])[..., 0]
    return Uncertainty(moves.T @ moves * groups / (groups - 1), groups - 1, shifts)


def distance(basis: Floats, error: Floats, covariance: Floats) -> float:
    """The root mean square over coefficients of an error, in standard errors. Both are (d, d) in φ."""
    errors, variances = (((basis @ matrix) * basis).sum(axis=1) for matrix in (error, covariance))
    return float(np.sqrt(np.mean(np.maximum(errors, 0) / np.maximum(variances, 1e-300))))
