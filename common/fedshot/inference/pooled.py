"""The fit on all rows in one place. Rehearsals report it; no estimator sees it."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.objective import Quadratic
from fedshot.models.rows import Rows
from fedshot.protocol.plan import Plan
from fedshot.study import SMALLEST_FLEET

JITTER = 1e-13  # keeps collinear columns solvable


def pooled_fit(plan: Plan, rows: Rows) -> tuple[Floats, Floats]:
    """Coefficients and standard errors: clustered by worker for a fleet, robust by row for sites."""
    frame = plan.frame
    objective = frame.objectives(rows.pooled())
    penalty = frame.penalty + Quadratic.around(np.zeros(frame.d), JITTER * np.eye(frame.d))
    point = objective.minimise(penalty, np.zeros(frame.d))[0][0]

    slopes = frame.loss.slope(objective.eta(point), objective.y)[0]
    scores = objective.z[0] * slopes[:, None] + frame.penalty.gradient(point)
    if SMALLEST_FLEET <= len(rows.counts) < objective.n:
        scores = np.add.reduceat(scores, np.cumsum(rows.counts) - rows.counts)
    curvature = objective.n * (objective.curvature(point)[0] + penalty.curvature)
    moves = scores @ np.linalg.solve(curvature, frame.basis.T)
    return frame.coefficients(point), np.sqrt((moves**2).sum(axis=0))
