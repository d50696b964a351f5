"""What a private signal's bounds may have cost, where the study shows a long tail.

Privacy needs bounded signals, so a tail's rows are clipped or get less weight. If the model is only roughly
right, that moves the fit, and the noise hides by how much. Models are least right in a long tail. So the
intervals allow for it by a share of the covariates' effect, which no number of workers narrows.
"""

from dataclasses import replace

import numpy as np

from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Solution
from fedshot.protocol.typical import lopsidedness, typical_curvature, z_spreads

MISFIT = 0.2  # the private fits of real and made-up tables lie up to this share from their pooled fits
LEAST_EFFECT = 0.35  # in eta; clipping a skewed response moves a fit even where the covariates do little
OVERDISPERSED = 3.0  # the variance of counts over their mean; covariates alone seldom explain more


def allowing_for_tails(plan: Plan, solution: Solution) -> Solution:
    if plan.study.epsilon is None:
        return solution
    spreads = z_spreads(plan)
    effect = float(np.linalg.norm(solution.point * spreads * np.logical_not(plan.formula.is_intercept)))
    if plan.model.scaled:  # the model can be no further off than its residuals are large
        effect = min(effect, max(1 - effect**2, 0) ** 0.5)
    tails = np.clip(lopsidedness(plan) - 0.5, 0, 1) + 2 * _is_overdispersed(plan)
    allowance = MISFIT * max(effect, LEAST_EFFECT) * tails
    return replace(solution, extra_covariance=solution.extra_covariance + np.diag((allowance / spreads) ** 2))


def _is_overdispersed(plan: Plan) -> bool:
    """Whether counts are declared to vary so much that the largest will be clipped."""
    declared = plan.study.columns[plan.formula.response.variable].spread or 0
    return not plan.model.largest_curvature and declared**2 > OVERDISPERSED * typical_curvature(plan)
