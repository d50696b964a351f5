"""The checks that every estimate passes before it is called reliable."""

import numpy as np

from fedshot.estimators.base import Estimate, Estimator
from fedshot.result import Finding

EDGE = 0.999


def judge(estimator: Estimator, estimate: Estimate, workers: int) -> list[Finding]:
    findings = list(estimate.findings)
    if estimator.boxed and np.abs(estimate.point).max() >= EDGE:
        findings.append(
            Finding("edge-of-box", "the estimate is at the edge of the search box; raise `radius`")
        )
    return findings
