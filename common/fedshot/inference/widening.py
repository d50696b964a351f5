"""How many times wider a solution's intervals are than the pooled fit's would be.

The pooled fit's variance is the solution's, less the noise that the method added. Where that noise is the
larger part, or is not known, the difference says nothing. The variance is then the one that the model
implies, dispersion·H⁻¹, which is rough: it knows nothing of clustering, or of counts that vary more than
Poisson's.
"""

import numpy as np

from fedshot.inference.uncertainty import Uncertainty
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Solution
from fedshot.study.standardise import null_coefficients

# A study declares the response's spread to two digits, so it cannot show a smaller 1 − R².
SMALLEST_DISPERSION = 0.02


def widening_of(plan: Plan, solution: Solution, uncertainty: Uncertainty) -> float:
    """The root mean square over coefficients."""
    variances, inverse = plan.coordinates.variances, solution.inverse_curvature
    total = variances(uncertainty.covariance)
    implied = _row_dispersion(plan, solution) * variances(inverse)
    if solution.added_noise is None:
        pooled = np.minimum(implied, total)
    else:
        added = variances(inverse @ solution.added_noise @ inverse + solution.extra_covariance)
        pooled = np.where(added <= total / 2, total - added, np.minimum(implied, total / 2))
    return float(np.sqrt(np.mean(np.divide(total, pooled, out=np.ones_like(total), where=pooled > 0))))


def _row_dispersion(plan: Plan, solution: Solution) -> float:
    """It is 1 for a likelihood. In the response's own units it is 1 − R², since those make its variance 1."""
    if not plan.model.scaled:
        return 1.0
    fitted = solution.point - plan.coordinates.point(null_coefficients(plan.study, plan.formula))
    return max(1 - float(fitted @ solution.curvature @ fitted) / solution.rows, SMALLEST_DISPERSION)
