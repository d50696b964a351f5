"""The one verdict. Every method's solution takes the same checks, and is reliable if no finding is fatal.

`reliable` says that the intervals can be trusted. They include the noise that the method added, a bound on
its bias, and what workers who abstained could have changed. `widening` says what that costs. A bound that is
too large to rely on is fatal instead. benchmarks/verdict.py checks all this on thousands of awkward studies.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from fedshot.inference import advice
from fedshot.inference.diagnosis import diagnose
from fedshot.inference.tails import allowing_for_tails
from fedshot.inference.uncertainty import Uncertainty, uncertainty_of
from fedshot.inference.widening import Widened, widen
from fedshot.models.rows import Abstention
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, Finding, RowScores, Solution
from fedshot.study import Study

# The largest bounds, in standard errors, that are still put into the intervals. Lower limits flag more
# results that are right.
LARGEST_BIAS = 5.0
LARGEST_FIRST_TERM = 2.5  # where only the first term that was left out is bounded; the rest can be far larger
LARGEST_BIAS_AT_A_KINK = 8.0  # past which a row misses its slope by no more than its move
# A smaller widening is reported only as a number. That from bias is named sooner, since a round removes it.
SLIGHT_WIDENING, NOTABLE_WIDENING = 1.15, 1.28
FEWEST_WORKERS = 10  # in a fleet, for a sandwich to mean anything
FEWEST_ROWS_EACH = 3  # for each coefficient
STEADY_FREEDOM = 50  # with fewer degrees of freedom, standard errors are themselves 10% uncertain
LOW_TURNOUT = 0.9  # of the workers that a fleet expects
TOLERABLE_CLIPPING = 0.02  # of signals, where ranges are narrow on purpose
CLIPPED_PULL = 0.5  # the share of its pull that a clipped worker loses, where one who abstains loses all
EDGE = 0.999  # of the search box


@dataclass(frozen=True, kw_only=True)
class Verdict:
    uncertainty: Uncertainty | None
    widening: float | None = None  # None where the intervals mean nothing
    excess: float | None = None  # how far a coefficient may lie from the pooled fit, in standard errors
    findings: list[Finding]


def judge(plan: Plan, solution: Solution, workers: int, abstentions: Counter[int]) -> Verdict:
    solution = allowing_for_tails(plan, solution)
    uncertainty, outside = uncertainty_of(solution), abstentions[Abstention.OUTSIDE]
    faults = [] if solution.scores is None else diagnose(plan, solution)
    findings = [
        *_too_few(plan, solution, workers),
        *_turnout(plan.study, workers + abstentions.total()),
        *faults,
        *solution.caveats,
        *_edge(plan, solution),
        *_clipping(plan.study, solution.clipping),
    ]
    widening = excess = None
    if uncertainty is not None and not faults:  # otherwise the standard errors mean nothing
        clipped = max(solution.clipping.certain_share - plan.study.faulty, 0) * workers
        widened = widen(plan, solution, uncertainty, workers, outside + CLIPPED_PULL * clipped)
        excess = max(widened.noise, widened.bias, widened.pull)
        if too_large := _bounds_too_large(plan, solution, widened, outside):
            findings += too_large
            unbounded = replace(solution, approximation=0.0, curvature_error=0.0)  # such bounds say nothing
            widened = widen(plan, unbounded, uncertainty, workers, outside=0)
        else:
            findings += _why_wider(plan, solution, widened)
        findings += _few_groups(solution, uncertainty)
        uncertainty, widening = widened.uncertainty, widened.widening
    if outside:
        message = f"{_outside(outside)}, and the fit describes the others"
        findings.append(Finding("abstained", message, fatal=False))
    findings += advice.for_the_study(plan, workers, findings)
    return Verdict(
        uncertainty=uncertainty, widening=widening, excess=excess, findings=_each_kind_once(findings)
    )


def _too_few(plan: Plan, solution: Solution, workers: int) -> list[Finding]:
    if not isinstance(solution.scores, RowScores) and workers < FEWEST_WORKERS:
        return [Finding("too-few-signals", f"{workers} signals are too few to compare with each other")]
    if solution.rows < FEWEST_ROWS_EACH * plan.d:
        return [Finding("too-few-signals", f"{solution.rows:.0f} rows are too few for {plan.d} coefficients")]
    return []


def _turnout(study: Study, signals: int) -> list[Finding]:
    """A study knows its sites, and only roughly how large its fleet is."""
    expected = study.workers or 0
    if study.has_sites and signals > expected:
        count = f"{signals} sites were counted, and the study expects {expected}"
        cure = "`fedshot withdraw ID` takes a signal out, and for `combine` leave out its file"
        return [Finding("extra-workers", f"{count}, so one may have sent under two ids; {cure}")]
    if signals < expected * (1 if study.has_sites else LOW_TURNOUT):
        message = f"{signals:,} of the {expected:,} expected workers were counted; the fit describes those"
        return [Finding("missing-workers", message, fatal=False)]
    return []


def _edge(plan: Plan, solution: Solution) -> list[Finding]:
    if not solution.confined or np.abs(solution.point).max() < EDGE:
        return []
    cure = "raise `radius`" if plan.study.box is None else "widen `box`"
    return [Finding("edge-of-box", f"the estimate is at the edge of the search box; {cure}")]


def _bounds_too_large(plan: Plan, solution: Solution, widened: Widened, outside: int) -> list[Finding]:
    pull = f"could move the estimate by {_about(widened.pull)} standard errors"
    if widened.pull > LARGEST_BIAS and outside:
        cure = "those workers name the column, so widen that in a new study"
        return [Finding("abstained", f"{_outside(outside)}, which {pull}; {cure}")]
    if widened.pull > LARGEST_BIAS:
        return [Finding("clipping", f"signals were clipped, which {pull}; {advice.next_round(plan)}")]
    if widened.bias > _largest_bias(plan, solution):
        cause = "the workers' losses were approximated too far from the answer"
        size = f"which may be off by {_about(widened.bias)} standard errors"
        return [Finding("no-convergence", f"{cause}, {size}; {advice.next_round(plan)}")]
    return []


def _why_wider(plan: Plan, solution: Solution, widened: Widened) -> list[Finding]:
    width = f"the intervals are up to {_about(widened.widening)} times as wide as a pooled fit's"
    if widened.widening > SLIGHT_WIDENING and widened.bias >= max(widened.noise, widened.pull):
        cure = f"to narrow them, {advice.next_round(plan)}"
        message = f"{width}, to allow for approximating the workers' losses; {cure}"
        return [Finding("approximate-errors", message, fatal=False)]
    if widened.widening < NOTABLE_WIDENING:
        return []
    if widened.pull > widened.noise:
        message = f"{width}, to allow for workers who abstained or were clipped"
        return [Finding("coarse", message, fatal=False)]
    cause = "privacy noise" if plan.study.epsilon else f"the method's own noise; {advice.for_noise(plan)}"
    # Groups measure their noise. Scores by row are themselves rounded, so then nothing checks the intervals.
    return [Finding("coarse", f"{width}, because of {cause}", fatal=isinstance(solution.scores, RowScores))]


def _largest_bias(plan: Plan, solution: Solution) -> float:
    if not plan.model.smooth:
        return LARGEST_BIAS_AT_A_KINK
    is_followed = solution.curvature_as_measured is not None  # from the workers' centres to the answer
    return LARGEST_BIAS if is_followed else LARGEST_FIRST_TERM


def _few_groups(solution: Solution, uncertainty: Uncertainty) -> list[Finding]:
    if isinstance(solution.scores, RowScores) or uncertainty.freedom >= STEADY_FREEDOM:
        return []
    message = "the standard errors are approximate, since they compare few workers"
    return [Finding("approximate-errors", message, fatal=False)]


def _clipping(study: Study, clipping: Clipping) -> list[Finding]:
    certain = clipping.certain_share
    if certain <= 0:
        return []
    share = f"{100 * clipping.share:.3g}% of signals"
    if clipping.expected:
        message = f"{share} were clipped, which pulls the estimate away from the pooled fit"
        return [Finding("clipping", message, fatal=bool(certain > TOLERABLE_CLIPPING + study.faulty))]
    message = f"{share} were far larger than the study's `spread` and `max_rows` allow"
    return [Finding("clipping", f"{message}; raise those, or `faulty` if some workers are broken")]


def _outside(workers: int) -> str:
    who = "1 worker" if workers == 1 else f"{workers:,} workers"
    return f"{who} abstained for a value outside the study's ranges or levels"


def _about(ratio: float) -> str:
    return f"about {ratio:.2g}" if ratio < 50 else "many"


def _each_kind_once(findings: list[Finding]) -> list[Finding]:
    """Of two with one kind, a fatal one is kept."""
    first: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: not finding.fatal):
        first.setdefault(finding.kind, finding)
    return list(first.values())
