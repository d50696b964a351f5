"""The one verdict. Every method's solution takes the same checks, and is reliable if no finding is fatal.

`reliable` says that the intervals can be trusted. Noise in the gradients only widens them, so it is reported.
The error of approximating the workers' losses is fatal, since the intervals show at most its random part.
"""

from dataclasses import dataclass

import numpy as np

from fedshot.inference.diagnosis import diagnose
from fedshot.inference.uncertainty import Uncertainty, uncertainty_of
from fedshot.inference.widening import widening_of
from fedshot.protocol.estimator import Estimator
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, Finding, RowScores, Solution
from fedshot.study import SMALLEST_FLEET, Study

# The distance from the pooled fit, in its standard errors, from which a result is no longer the same fit. As
# a bias it would leave 95% intervals covering 87%.
LARGEST_DISTANCE = 0.8
FEWEST_WORKERS, FEWEST_PER_COEFFICIENT = 10, 3  # for a sandwich to mean anything
STEADY_FREEDOM = 50  # with fewer degrees of freedom, standard errors are themselves 10% uncertain
LOW_TURNOUT = 0.9  # of the expected workers
TOLERABLE_CLIPPING = 0.01  # of signals, where ranges are narrow on purpose
EDGE = 0.999  # of the search box


@dataclass(frozen=True, kw_only=True)
class Verdict:
    uncertainty: Uncertainty | None
    widening: float | None = None
    excess: float | None = None  # the expected distance from the pooled fit, in its standard errors
    findings: list[Finding]


def judge(estimator: Estimator, solution: Solution, workers: int) -> Verdict:
    plan, uncertainty = estimator.plan, uncertainty_of(solution)
    faults = [] if solution.scores is None else diagnose(plan, solution)
    findings = [*_count(plan, solution, workers), *faults, *solution.caveats, *_edge(plan, solution)]
    widening = excess = None
    if uncertainty is not None and not faults:  # otherwise the standard errors mean nothing
        widening = widening_of(plan, solution, uncertainty)
        noise = max(widening**2 - 1, 0) ** 0.5
        excess = max(noise, solution.approximation_error)
        if solution.approximation_error > LARGEST_DISTANCE:
            findings.append(_biased(solution.approximation_error, estimator.method.if_biased))
        elif noise > LARGEST_DISTANCE:
            findings.append(_widened(plan, solution, widening))
        findings += _rough_errors(solution, uncertainty)
    findings += _clipping(plan.study, solution.clipping)
    if any(finding.fatal for finding in findings):
        findings += _advice(plan.study, workers)
    return Verdict(
        uncertainty=uncertainty, widening=widening, excess=excess, findings=_each_kind_once(findings)
    )


def _count(plan: Plan, solution: Solution, workers: int) -> list[Finding]:
    expected, fewest = plan.study.workers, FEWEST_PER_COEFFICIENT * plan.d
    if isinstance(solution.scores, RowScores):
        if solution.rows < fewest:
            return [
                Finding("too-few-signals", f"{solution.rows:.0f} rows are too few for {plan.d} coefficients")
            ]
    elif workers < max(FEWEST_WORKERS, fewest):
        return [Finding("too-few-signals", f"{workers} signals are too few to judge {plan.d} coefficients")]
    if expected and workers < LOW_TURNOUT * expected:
        message = f"{workers:,} of the {expected:,} expected workers were counted; the fit describes those"
        return [Finding("missing-workers", message, fatal=False)]
    return []


def _edge(plan: Plan, solution: Solution) -> list[Finding]:
    if not solution.confined or np.abs(solution.point).max() < EDGE:
        return []
    advice = "raise `radius`" if plan.study.box is None else "widen `box`"
    return [Finding("edge-of-box", f"the estimate is at the edge of the search box; {advice}")]


def _widened(plan: Plan, solution: Solution, widening: float) -> Finding:
    cause, advice = (
        ("privacy noise", "") if plan.study.epsilon else ("the method's own noise", "; raise `bits`")
    )
    message = f"{cause} makes the intervals {_about(widening)} times as wide as the pooled fit's{advice}"
    # Groups measure their noise. Scores by row are themselves rounded, so then nothing checks the intervals.
    return Finding("coarse", message, fatal=isinstance(solution.scores, RowScores))


def _biased(bias: float, advice: str) -> Finding:
    distance = f"{_about(bias)} standard errors from the pooled fit"
    message = f"the workers' losses were approximated too far from the answer, {distance}; {advice}"
    return Finding("no-convergence", message)


def _rough_errors(solution: Solution, uncertainty: Uncertainty) -> list[Finding]:
    if not isinstance(solution.scores, RowScores) and uncertainty.freedom < STEADY_FREEDOM:
        message = "the standard errors are approximate, since they compare few workers"
    elif solution.rough_errors:
        message = "the standard errors are approximate, and may be more than 15% from the pooled fit's"
    else:
        return []
    return [Finding("approximate-errors", message, fatal=False)]


def _clipping(study: Study, clipping: Clipping) -> list[Finding]:
    certain = clipping.share - 3 * clipping.std_error
    if certain <= 0:
        return []
    share = f"{100 * clipping.share:.3g}% of signals"
    if clipping.expected:
        message = f"{share} were clipped, which pulls the estimate away from the pooled fit"
        return [Finding("clipping", message, fatal=bool(certain > TOLERABLE_CLIPPING + study.faulty))]
    advice = "check its ranges, `mean_rows` and `max_rows`, or set `faulty` to expect broken workers"
    return [Finding("clipping", f"{share} were far larger than the study allows; {advice}")]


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


def _about(ratio: float) -> str:
    return f"about {ratio:.2g}" if ratio < 50 else "many"


def _each_kind_once(findings: list[Finding]) -> list[Finding]:
    first: dict[tuple[str, bool], Finding] = {}
    for finding in findings:
        first.setdefault((finding.kind, finding.fatal), finding)
    return list(first.values())
