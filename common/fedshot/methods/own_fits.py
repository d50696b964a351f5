"""Workers' own fits, the paper's θⁱ, and what the study alone says of them."""

from typing import NamedTuple

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.newton import minimise
from fedshot.models.objective import Objective
from fedshot.models.quadratic import Quadratic
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import stand_ins

# Gives a worker with fewer rows than coefficients one minimiser, and moves no other by more than about this
# share. The protocol fixes it.
LIGHT_PENALTY = 1e-4


def own_fits(objective: Objective, penalty: Quadratic) -> Floats:
    """[worker] (k, d) each worker's minimiser, clipped to the search box."""
    penalty += Quadratic.spherical(objective.d, LIGHT_PENALTY)
    return np.clip(minimise(objective, penalty, np.zeros((objective.workers, objective.d))).points, -1, 1)


class TypicalFit(NamedTuple):
    curvature: Floats  # (d, d) of one row
    spread: Floats  # (d,) the standard deviation of a worker's own fit, if workers are alike


def typical_fit(plan: Plan, rows: float) -> TypicalFit:
    """For workers with so many rows, by the sandwich formula on made-up ones."""
    expansion = stand_ins(plan).expand(np.zeros(plan.d))
    factor = expansion.curvature_factor().reshape(-1, plan.d)
    curvature = factor.T @ factor / len(factor) + plan.penalty.curvature
    return TypicalFit(curvature, (expansion.gradient @ np.linalg.pinv(curvature)).std(axis=0) / rows**0.5)
