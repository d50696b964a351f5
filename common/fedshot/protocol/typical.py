"""What a plan says of a typical row, in standardised coordinates. No signal is needed for any of it."""

import numpy as np

from fedshot.arrays import Bools, Floats
from fedshot.models.objective import Objective
from fedshot.protocol.plan import Plan
from fedshot.study import Study
from fedshot.study.declared import Marginal, marginal, second_moments, stand_in_rows, term_means, term_ranges

STAND_IN_WORKERS = 4096  # enough to know a typical size to 2%
LONG_TAIL = 5.0  # see `lopsidedness`
FAINTEST_CURVATURE = 1e-6  # keeps a division by the typical curvature finite


def z_spreads(plan: Plan) -> Floats:
    """(d,) the root mean square of each column of z. Times this, φ is in units of eta."""
    if plan.study.box is None:
        return np.full(plan.d, plan.study.radius or plan.model.radius)
    sizes = np.sqrt(np.diag(second_moments(plan.study, plan.formula)))
    return np.asarray(np.where(sizes > 0, sizes, 1) * np.diag(plan.coordinates.basis) / plan.unit)


def largest_z(plan: Plan) -> float:
    """The farthest that the declared ranges let an entry of z lie from zero, in its column's spreads."""
    middle, half_width = _middle_and_half_width(plan)
    basis = plan.coordinates.basis / plan.unit
    return float(((np.abs(middle @ basis) + half_width @ np.abs(basis)) / z_spreads(plan)).max())


def largest_residual(plan: Plan) -> float:
    """The farthest that the declared ranges let a label lie from its eta at the origin."""
    study, formula, origin = plan.study, plan.formula, plan.coordinates.origin
    middle, half_width = _middle_and_half_width(plan)
    response = marginal(study, formula.response)
    offset = marginal(study, formula.offset) if formula.offset else Marginal(0, 0, 0, 0)
    lowest_eta = middle @ origin - half_width @ np.abs(origin) + offset.low
    highest_eta = middle @ origin + half_width @ np.abs(origin) + offset.high
    return float(max(response.high - lowest_eta, highest_eta - response.low)) / plan.unit


def typical_curvature(plan: Plan) -> float:
    """The loss's second derivative in eta under the null model."""
    mean = marginal(plan.study, plan.formula.response).mean / plan.unit
    return max(plan.model.typical_curvature(mean), FAINTEST_CURVATURE)


def typical_offset(plan: Plan) -> float:
    """A typical row's eta at φ = 0."""
    study, formula = plan.study, plan.formula
    offset = marginal(study, formula.offset).mean if formula.offset else 0.0
    return float(term_means(study, formula) @ plan.coordinates.origin + offset) / plan.unit


def intercept_direction(plan: Plan) -> Floats:
    """The move in φ that adds 1 to every row's eta, or comes nearest to that without an intercept."""
    basis, spreads = plan.coordinates.basis, z_spreads(plan)
    if any(plan.formula.is_intercept):
        return np.asarray(np.linalg.solve(basis, np.array(plan.formula.is_intercept) * plan.unit))
    means = term_means(plan.study, plan.formula) @ basis / plan.unit
    direction = means / spreads**2  # the regression of a constant 1 on z
    if direction @ means > 0.25:  # its R²; any clearly positive one will do
        return np.asarray(direction)
    # Centred columns cannot move the mean of eta. Any direction of unit effect then gives its typical size.
    return np.asarray(1 / (spreads * plan.d**0.5))


def vague_columns(study: Study) -> list[str]:
    """Those of which the study gives only the range. One from 0 to 1 leaves little unsaid."""
    numeric = {name: column for name, column in study.columns.items() if column.range not in (None, (0, 1))}
    return [name for name, column in numeric.items() if None in (column.centre, column.spread)]


def has_vague_column(plan: Plan) -> Bools:
    """(d,) the terms that have one."""
    vague = vague_columns(plan.study)
    return np.array([any(factor.variable in vague for factor in term.factors) for term in plan.formula.terms])


def lopsidedness(plan: Plan) -> float:
    """How many spreads further a covariate's range reaches on one side of its centre than on the other.

    It is below 1 for a sample from a symmetric distribution, and above 5 for a long tail.
    """
    marginals = [marginal(plan.study, factor) for factor in plan.formula.predictors if factor.level is None]
    numeric = [own for own in marginals if own.spread and (own.low, own.high) != (0, 1)]
    return max((abs(own.high + own.low - 2 * own.mean) / own.spread for own in numeric), default=0.0)


def tail_factor(plan: Plan) -> float:
    """From 1 to 3: how much further a polynomial strays from the loss because of a long tail's rows."""
    return 1 + min(lopsidedness(plan) / LONG_TAIL, 2)


def stand_ins(plan: Plan, workers: int = STAND_IN_WORKERS, rows: int = 1) -> Objective:
    """Made-up workers with the declared columns."""
    return plan.objective(stand_in_rows(plan.study, plan.formula, workers, rows))


def _middle_and_half_width(plan: Plan) -> tuple[Floats, Floats]:
    low, high = term_ranges(plan.study, plan.formula)
    return (low + high) / 2, (high - low) / 2
