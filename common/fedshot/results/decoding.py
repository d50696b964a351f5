"""[aggregator] Tallies to a result in the table's units."""

from collections.abc import Sequence

from scipy.special import stdtrit

from fedshot.inference.influence import decode_guarded
from fedshot.inference.verdict import judge
from fedshot.methods import build_estimator
from fedshot.protocol.estimator import Wave
from fedshot.results.result import Finding, Result
from fedshot.uplinks.randomised_response import privacy_statement


def decode_result(waves: Sequence[Wave]) -> Result:
    """From every plan of the study, in order, each with its tally."""
    plan = waves[-1].plan
    estimator = build_estimator(plan)
    workers = sum(wave.tally.workers for wave in waves)

    coefficients, details = {}, {}
    std_error = interval = freedom = None
    findings = [Finding("too-few-signals", "no signal has arrived")]
    if workers:
        estimate = decode_guarded(estimator, waves)
        coefficients, details = plan.named(plan.frame.coefficients(estimate.point)), estimate.details
        findings = judge(estimator, estimate, workers)
        if estimate.uncertainty is not None:
            freedom = float(estimate.uncertainty.freedom)
            std_error = plan.named(estimate.uncertainty.std_errors(plan.frame.basis))
            t = float(stdtrit(freedom, 0.975))
            interval = {n: (c - t * std_error[n], c + t * std_error[n]) for n, c in coefficients.items()}
    return Result(
        formula=plan.study.formula,
        family=plan.study.family,
        method=plan.method,
        reason=plan.reason,
        bits=plan.bits,
        max_payload_bits=max(
            (build_estimator(w.plan).layout.bits for w in waves if w.tally.workers), default=0
        ),
        workers=workers,
        estimate=coefficients,
        std_error=std_error,
        interval=interval,
        freedom=freedom,
        reliable=not any(finding.fatal for finding in findings),
        findings=findings,
        privacy=privacy_statement(plan.study),
        details=details,
    )
