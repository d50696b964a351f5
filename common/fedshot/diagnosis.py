"""Names the faults that show in a fit's curvature: collinear terms, separation and excess error."""

import numpy as np

from fedshot.arrays import Floats
from fedshot.inference import FLAT
from fedshot.marginals import mean_and_spread, second_moments, term_means
from fedshot.plan import Plan
from fedshot.result import Finding

# Counts and yes/no outcomes vary about as much as their curvature. Far less means a perfect fit.
SEPARATED = 0.05
LARGEST_EXCESS = 0.8  # expected distance from the pooled fit, in its standard errors


def check_curvature(plan: Plan, curvature: Floats, meat: Floats | None, floor: float = 0.0) -> list[Finding]:
    """`meat` is the covariance of the summed gradient, if enough is known of it. All is in φ."""
    strengths, directions = np.linalg.eigh(curvature)
    flat = strengths <= max(floor, FLAT * strengths[-1], 0)
    findings = []
    if flat.any():
        terms = terms_along(plan, directions[:, flat])
        message = f"the data cannot tell these terms apart, or hold no rows for one: {terms}; drop one or set `ridge`"
        findings.append(Finding("collinear", message))
    if meat is not None and not plan.frame.loss.scaled and not plan.study.ridge and not flat.all():
        whitening = directions[:, ~flat] / np.sqrt(strengths[~flat])
        dispersions, along = np.linalg.eigh(whitening.T @ meat @ whitening)
        if dispersions[0] < SEPARATED:
            terms = terms_along(plan, whitening @ along[:, dispersions < SEPARATED])
            outcome = plan.model.response.variable
            message = f"some rows' {outcome} is predicted perfectly, so no finite fit exists for: {terms}"
            findings.append(Finding("separation", f"{message}; drop a term or set `ridge`"))
    return findings


def check_excess(rounding: float, approximation: float, advice: str) -> list[Finding]:
    """Both are distances from the pooled fit that the method expects, in standard errors."""
    excess = np.hypot(rounding, approximation)
    if excess <= LARGEST_EXCESS:
        return []
    distance = f"about {excess:.2g} standard errors from the pooled fit"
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
