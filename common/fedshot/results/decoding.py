"""[aggregator] The last steps: sums to a solution, the verdict on it, and a result in the table's units."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace
from scipy.special import stdtrit

from fedshot.inference.influence import solve_guarded
from fedshot.inference.uncertainty import std_errors
from fedshot.inference.verdict import judge
from fedshot.protocol import schedule
from fedshot.protocol.estimator import Wave
from fedshot.protocol.solution import Finding, Solution
from fedshot.results.result import Result

EACH_ROUND = "; each round from the same rows spends that again"


def decode_result(waves: Sequence[Wave]) -> Result:
    """From every plan of the study, in order, each with its tally."""
    estimator, plan = waves[-1].estimator, waves[-1].plan
    answered = [wave for wave in waves if wave.workers]
    abstentions = sum((wave.tally.abstentions for wave in waves), Counter[int]())
    result = Result(
        formula=plan.study.formula,
        family=plan.study.family,
        method=plan.method,
        reason=plan.reason,
        bits=plan.bits,
        max_payload_bits=max((wave.estimator.layout.bits for wave in waves if wave.tally.signals), default=0),
        round=plan.round,
        abstained=abstentions.total(),
        workers=sum(wave.workers for wave in answered),
        estimate={},
        reliable=False,
        findings=[
            Finding("too-few-signals", "every worker abstained" if abstentions else "no signal has arrived")
        ],
        privacy=estimator.uplink.privacy(plan.study)
        + (EACH_ROUND if plan.study.epsilon and plan.round > 1 else ""),
    )
    if not answered:
        return result

    solution = solve_guarded(answered)
    verdict = judge(plan, solution, result.workers, abstentions)

    shared_details = {
        "form": estimator.method.form,
        "waves": schedule.describe(answered, solution) if estimator.method.in_waves else None,
        "excess": verdict.excess,
        # For the next round's plan, and so in φ.
        "curvature": (solution.curvature / solution.rows).tolist(),
        "dispersion": _dispersion(solution),
    }
    result = replace(
        result,
        estimate=plan.coefficients(solution.point),
        rows=solution.counted_rows or (result.workers if plan.study.max_rows == 1 else None),
        dropped=solution.dropped_rows,
        widening=verdict.widening,
        reliable=not any(finding.fatal for finding in verdict.findings),
        findings=verdict.findings,
        details={key: value for key, value in shared_details.items() if value is not None} | solution.details,
    )
    if verdict.uncertainty is None:
        return result
    freedom, errors = verdict.uncertainty.freedom, plan.named(std_errors(plan, verdict.uncertainty))
    t = float(stdtrit(freedom, 0.975))
    interval = {name: (c - t * errors[name], c + t * errors[name]) for name, c in result.estimate.items()}
    return replace(result, std_error=errors, interval=interval, freedom=float(freedom))


def _dispersion(solution: Solution) -> float | None:
    """The gradient's variance over the curvature, as a mean over directions."""
    if solution.scores is None or not solution.inverse_curvature.any():
        return None
    return float((solution.inverse_curvature * solution.scores.covariance).sum()) / len(solution.point)
