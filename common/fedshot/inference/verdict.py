"""The checks that every estimate passes before it is called reliable."""

import numpy as np

from fedshot.protocol.estimator import Estimate, Estimator, Uncertainty
from fedshot.protocol.plan import Plan
from fedshot.results.result import Finding
from fedshot.study import SMALLEST_FLEET, Study
from fedshot.uplinks.sampler import clipping_noise

EDGE = 0.999
FEWEST_GROUPS = 10  # for standard errors from the differences between them
HEAVY_CLIPPING = 0.01


def judge(estimator: Estimator, estimate: Estimate, workers: int) -> list[Finding]:
    plan, findings = estimator.plan, list(estimate.findings)
    if estimator.boxed and np.abs(estimate.point).max() >= EDGE:
        advice = "raise `radius`" if plan.study.box is None else "widen `box`"
        findings.append(Finding("edge-of-box", f"the estimate is at the edge of the search box; {advice}"))
    findings = (
        _count(plan, estimate.uncertainty, workers) + findings + _clipping(plan, estimate.clipped, workers)
    )
    if estimate.uncertainty is not None and estimate.uncertainty.approximate:
        message = "the standard errors are approximate, and may be more than 15% from the pooled fit's"
        findings.append(Finding("approximate-errors", message, fatal=False))
    if any(finding.fatal for finding in findings):
        findings += _advice(plan.study, workers)
    # A method's own finding is more exact than the general one of the same kind.
    kinds = [(finding.kind, finding.fatal) for finding in findings]
    return [finding for place, finding in enumerate(findings) if kinds[place] not in kinds[:place]]


def _advice(study: Study, workers: int) -> list[Finding]:
    """What a hand-written study left out. That is a likelier cause than the symptom that was found."""
    vague = [name for name, c in study.columns.items() if c.range and None in (c.centre, c.spread)]
    changes = []
    if study.epsilon is None and workers < SMALLEST_FLEET and not study.has_sites:
        changes.append(f"set `workers = {workers}` if these are all the sites")
    elif study.workers is None:
        changes.append("give `workers`, which decides the method")
    if vague:
        changes.append(f"give a rough `centre` and `spread` for {', '.join(vague)}")
    return [Finding("advice", f"in the next study, {', and '.join(changes)}", fatal=False)] if changes else []


def _count(plan: Plan, uncertainty: Uncertainty | None, workers: int) -> list[Finding]:
    expected, d = plan.study.workers, plan.frame.d
    by_group = uncertainty is None or uncertainty.shifts is not None
    if by_group and workers < max(FEWEST_GROUPS, 3 * d):
        return [Finding("too-few-signals", f"{workers} signals are too few to judge {d} coefficients")]
    findings = []
    if expected and workers < 0.9 * expected:
        message = f"{workers:,} of the {expected:,} expected workers were counted; the fit describes those"
        findings.append(Finding("missing-workers", message, fatal=False))
    if uncertainty is not None and by_group and uncertainty.freedom < 50:
        message = "the standard errors are approximate, since they compare few workers"
        findings.append(Finding("approximate-errors", message, fatal=False))
    return findings


def _clipping(plan: Plan, clipped: float, workers: int) -> list[Finding]:
    study = plan.study
    certain = clipped - (3 * clipping_noise(study.epsilon, workers) if study.epsilon else 0)
    if certain <= 0:
        return []
    message = (
        f"{100 * clipped:.3g}% of signals were clipped, which pulls the estimate away from the pooled fit"
    )
    return [Finding("clipping", message, fatal=bool(certain > HEAVY_CLIPPING + study.faulty))]
