"""[aggregator] The last steps: sums to a solution, the verdict on it, and a result in the table's units."""

from collections.abc import Sequence

from msgspec.structs import replace
from scipy.special import stdtrit

from fedshot.inference.influence import solve_guarded
from fedshot.inference.uncertainty import std_errors
from fedshot.inference.verdict import judge
from fedshot.protocol import schedule
from fedshot.protocol.estimator import Wave
from fedshot.protocol.solution import Finding
from fedshot.results.result import Result


def decode_result(waves: Sequence[Wave]) -> Result:
    """From every plan of the study, in order, each with its tally."""
    estimator, plan = waves[-1].estimator, waves[-1].plan
    answered = [wave for wave in waves if wave.workers]
    result = Result(
        formula=plan.study.formula,
        family=plan.study.family,
        method=plan.method,
        reason=plan.reason,
        bits=plan.bits,
        max_payload_bits=max((wave.estimator.layout.bits for wave in answered), default=0),
        workers=sum(wave.workers for wave in answered),
        estimate={},
        reliable=False,
        findings=[Finding("too-few-signals", "no signal has arrived")],
        privacy=estimator.uplink.privacy(plan.study),
    )
    if not answered:
        return result

    solution = solve_guarded(answered)
    verdict = judge(estimator, solution, result.workers)

    shared_details = {
        "form": estimator.method.form,
        "waves": schedule.describe(answered, solution) if estimator.method.in_waves else None,
        "excess": verdict.excess,
    }
    result = replace(
        result,
        estimate=plan.coefficients(solution.point),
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
