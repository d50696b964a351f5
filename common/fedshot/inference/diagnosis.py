"""Names the faults that show in a fit's curvature: collinear terms, separation and excess error."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.inference.uncertainty import spectrum
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import mean_and_spread, second_moments, term_means, typical_curvature, z_spreads
from fedshot.results.result import Finding

# Where an outcome is separated, the curvature fades as the fit runs away, and the residuals fade faster.
FADED = 0.25  # of the usual curvature
QUIET = 0.1  # variance of the gradient over the curvature; about 1 for counts and yes/no outcomes
LOUD = 20.0  # times the median of that: a lone exception to the rule, met after the fit had run away
LARGEST_EXCESS = 0.8  # expected distance from the pooled fit, in its standard errors


def check_curvature(plan: Plan, curvature: Floats, floor: float = 0.0) -> list[Finding]:
    """The curvature is in φ. Up to the floor it may be rounding alone."""
    _, directions, kept = spectrum(curvature, floor)
    if kept.all():
        return []
    message = "the data cannot tell these terms apart, or hold no rows for one"
    return [
        Finding("collinear", f"{message}: {terms_along(plan, directions[:, ~kept])}; drop one or set `ridge`")
    ]


def check_separation(plan: Plan, curvature: Floats, meat: Floats, floor: float = 0.0) -> list[Finding]:
    """From one row's mean curvature and the covariance of its gradient, in φ."""
    strengths, directions, kept = spectrum(curvature, floor)
    if plan.frame.loss.scaled or plan.study.ridge or not kept.any():
        return []
    whitening = directions[:, kept] / np.sqrt(strengths[kept])
    dispersions, along = np.linalg.eigh(whitening.T @ meat @ whitening)
    along = whitening @ along  # each has curvature 1
    usual = typical_curvature(plan) * ((along * z_spreads(plan)[:, None]) ** 2).sum(axis=0)
    separated = ((dispersions < QUIET) | (dispersions > LOUD * np.median(dispersions))) & (FADED * usual > 1)
    if not separated.any():
        return []
    outcome, terms = plan.model.response.variable, terms_along(plan, along[:, separated])
    message = f"some rows' {outcome} is predicted perfectly, or nearly, so the fit runs away in: {terms}"
    return [Finding("separation", f"{message}; drop a term or set `ridge`")]


def check_excess(rounding: float, approximation: float, advice: str) -> list[Finding]:
    """Both are distances from the pooled fit that the method expects, in standard errors."""
    excess = np.hypot(rounding, approximation)
    if excess <= LARGEST_EXCESS:
        return []
    # Rounding can hide the sampling error altogether, and then the ratio of the two means nothing.
    distance = f"{f'about {excess:.2g}' if excess < 50 else 'many'} standard errors from the pooled fit"
    if rounding > approximation:
        return [Finding("coarse", f"rounding leaves the estimate {distance}; raise `bits`")]
    return [
        Finding(
            "no-convergence",
            f"the workers' losses were approximated too far from the answer, {distance}; {advice}",
        )
    ]


def terms_along(plan: Plan, directions: Floats) -> str:
    """The terms that take a real part in any of these (d, count) directions."""
    study, model = plan.study, plan.model
    variances = np.diag(second_moments(study, model)) - term_means(study, model) ** 2
    sizes = np.sqrt(np.maximum(variances, 0))
    # A constant column has no spread to weigh it by, and it is the intercept's twin.
    constant = np.array([all(mean_and_spread(study, f)[1] == 0 for f in t.factors) for t in model.terms])
    named = np.array([bool(term.factors) for term in model.terms])
    moves = np.abs(plan.frame.basis @ directions)
    parts = moves * np.where(constant & named, np.abs(term_means(study, model)) + 1, sizes)[:, None]
    involved = (parts >= 0.25 * parts.max(axis=0)).any(axis=1)
    return ", ".join(np.array(model.names)[involved])
