"""The faults that show in the curvature: terms that cannot be told apart, and a separated outcome."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.quadratic import NEGLIGIBLE, relative_spectrum, spectrum
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Finding, GroupScores, Solution
from fedshot.protocol.typical import has_vague_column, intercept_direction, typical_curvature, z_spreads
from fedshot.study.declared import marginal, second_moments, term_means

# Noise of this share of the strongest curvature could hide an ordinary direction, and not only an empty one.
# Where the study gives only ranges, ordinary directions can be far weaker.
LOUD_NOISE, FAINT_NOISE = 0.01, 1e-5
# A curvature that only just clears the floor of privacy noise was probably lifted over it, above all then.
CLEAR_OF_NOISE, FAR_CLEAR_OF_NOISE = 1.25, 2.0
INVOLVED = 0.25  # a term is named if its part in a direction is this share of the largest

# Where an outcome is separated, the curvature fades as the fit runs away, and the residuals fade faster.
# tests/inference/test_verdict.py has tables on each side of these limits.
FADED_CURVATURE = 0.25  # of the null model's
VANISHED_CURVATURE = 0.01  # of that at the workers' own fits
LOW_DISPERSION = 0.1  # the gradient's variance over the curvature, which is about 1 for a likelihood
HIGH_DISPERSION = 20.0  # times the median: a lone exception to the rule, met after the fit had run away


def diagnose(plan: Plan, solution: Solution) -> list[Finding]:
    return _ran_away(plan, solution) or _weak_curvature(plan, solution) + _separation(plan, solution)


def _weak_curvature(plan: Plan, solution: Solution) -> list[Finding]:
    is_vague = bool(has_vague_column(plan).any())
    floor = solution.curvature_floor
    if plan.study.epsilon:
        floor *= FAR_CLEAR_OF_NOISE if is_vague else CLEAR_OF_NOISE
    eigenvalues, eigenvectors, clear = spectrum(solution.curvature, floor)
    bends_down = eigenvalues[0] < -max(floor, NEGLIGIBLE * eigenvalues[-1])
    if bends_down or (clear.all() and not solution.converged):
        return [
            Finding("no-convergence", "the loss that the signals describe has no minimum near the estimate")
        ]
    if clear.all():
        return []
    if not clear.any():
        cure = "a larger `epsilon`" if plan.study.epsilon else "more `bits`"
        return [Finding("too-few-signals", f"noise hides all curvature; this takes more workers or {cure}")]
    terms = terms_along(plan, eigenvectors[:, ~clear])
    if floor > (FAINT_NOISE if is_vague else LOUD_NOISE) * eigenvalues[-1]:
        causes = "there are too few `bits` or signals, the terms are collinear, or the outcome is separated"
        return [Finding("flat", f"the signals show no clear curvature along {terms}: {causes}")]
    message = "the data cannot tell these terms apart, or hold no rows for one"
    return [Finding("collinear", f"{message}: {terms}; drop one or {_more_ridge(plan)}")]


def _separation(plan: Plan, solution: Solution) -> list[Finding]:
    scores = solution.scores
    # A variance in each of d directions takes several times d groups.
    too_few_groups = isinstance(scores, GroupScores) and len(scores.values) <= 4 * plan.d
    if plan.model.scaled or plan.study.ridge or scores is None or too_few_groups:
        return []
    dispersions, directions = relative_spectrum(
        scores.covariance, solution.curvature, solution.curvature_floor
    )
    if not len(dispersions):
        return []
    directions *= solution.rows**0.5  # so that one row's curvature is 1 in each
    null_curvature = min(typical_curvature(plan), 1)
    null_curvatures = null_curvature * ((directions * z_spreads(plan)[:, None]) ** 2).sum(axis=0)
    faded = FADED_CURVATURE * null_curvatures > 1

    # Added noise also raises the dispersion where the curvature is faint, so that much is no exception.
    noise = scores.covariance if solution.added_noise is None else solution.added_noise
    noise_dispersions = ((directions.T @ noise) * directions.T).sum(axis=1) / solution.rows
    exceptional = dispersions - 2 * noise_dispersions > HIGH_DISPERSION * np.median(dispersions)
    # Sites describe their rows before there is a fit, and counts have outliers of their own.
    exceptional &= isinstance(scores, GroupScores) and plan.model.has_binary_labels

    # Counts can also vary little without being separated. So unless all curvature has faded, the dispersion
    # must be low beside the other directions'. A fit that stopped early has not faded, which only rare
    # outcomes excuse.
    row_curvature = intercept_direction(plan) @ solution.curvature @ intercept_direction(plan) / solution.rows
    usual = 1 if row_curvature < FADED_CURVATURE * null_curvature else min(dispersions[-1], 1)
    without_residuals = (dispersions < LOW_DISPERSION * usual) & (faded | (row_curvature < 1))
    separated = without_residuals | (faded & exceptional)
    return _separated(plan, directions[:, separated])


def _ran_away(plan: Plan, solution: Solution) -> list[Finding]:
    """Where the loss can be followed far from the workers' centres, its curvature shows this by itself."""
    if solution.curvature_as_measured is None or plan.model.scaled:
        return []
    shares_left, directions = relative_spectrum(
        solution.curvature, solution.curvature_as_measured, solution.curvature_floor
    )
    return _separated(plan, directions[:, np.abs(shares_left) < VANISHED_CURVATURE])


def _separated(plan: Plan, directions: Floats) -> list[Finding]:
    if not directions.size:
        return []
    outcome, terms = plan.formula.response.variable, terms_along(plan, directions)
    message = f"some rows' {outcome} is predicted perfectly, or nearly, so the fit runs away in: {terms}"
    return [Finding("separation", f"{message}; drop a term or {_more_ridge(plan)}")]


def _more_ridge(plan: Plan) -> str:
    return "raise `ridge`" if plan.study.ridge else "set `ridge`"


def terms_along(plan: Plan, directions: Floats) -> str:
    """The terms that take a real part in any of these (d, count) directions of φ."""
    study, formula = plan.study, plan.formula
    means = term_means(study, formula)
    spreads = np.sqrt(np.maximum(np.diag(second_moments(study, formula)) - means**2, 0))
    # A constant column is the intercept's twin. It has no spread to weigh it by, so its value does.
    constant = [
        bool(term.factors) and all(marginal(study, factor).spread == 0 for factor in term.factors)
        for term in formula.terms
    ]
    parts = (
        np.abs(plan.coordinates.basis @ directions) * np.where(constant, np.abs(means) + 1, spreads)[:, None]
    )
    return ", ".join(np.array(plan.names)[(parts >= INVOLVED * parts.max(axis=0)).any(axis=1)])
