"""Standard errors from the differences between groups of workers. They cost no bits."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.estimators.base import Uncertainty


def group_count(columns: int) -> int:
    """Enough groups for standard errors good to 3%, or fewer where each group's sums are large."""
    return min(512, max(64, 2**20 // columns))


def sandwich(scores: Floats, curvatures: Floats) -> Uncertainty | None:
    """From each group's (groups, d) gradient at the estimate and its (groups, d, d) curvature."""
    groups = len(scores)
    if groups < 2:
        return None
    total = curvatures.sum(axis=0)
    moves = scores @ np.linalg.pinv(total).T
    jitter = 1e-12 * np.abs(np.diag(total)).max() * np.eye(len(total))
    shifts = np.linalg.solve(total - curvatures + jitter, scores[..., None])[..., 0]
    return Uncertainty(moves.T @ moves * groups / (groups - 1), groups - 1, shifts)
