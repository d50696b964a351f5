"""What the study alone says of the workers' own fits."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.objective import Objectives
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import stand_in_rows


def stand_ins(plan: Plan) -> Objectives:
    """One-row workers with the declared columns."""
    return plan.frame.objectives(stand_in_rows(plan.study, plan.model, 4096, 1))


def minimiser_spread(plan: Plan, rows: float) -> Floats:
    """(d,) the standard deviation, in φ, of a minimiser of this many rows if workers are alike."""
    workers, origin = stand_ins(plan), np.zeros(plan.frame.d)
    weights = workers.loss.curvature(workers.eta(origin), workers.y)
    curvature = (workers.z[:, 0] * weights).T @ workers.z[:, 0] / len(weights) + plan.frame.penalty.curvature
    return np.asarray((workers.gradient(origin) @ np.linalg.pinv(curvature)).std(axis=0) / rows**0.5)
