"""[aggregator] Guards against bad workers, by decoding again without some groups of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedshot.arrays import Bools, Floats
from fedshot.protocol.estimator import Estimate, Estimator, Wave
from fedshot.results.result import Finding

OUTLYING = 6.0  # robust spreads from the median group
ROUNDS = MOST_SUSPECTS = 3
# Among fewer groups or workers, honest ones move an estimate as far as the limits below.
FEWEST_GROUPS, FEWEST_WORKERS = 32, 200
# Moves of a coefficient when one group is left out, in the standard errors of the fit without it.
SUSPECT = 0.4
# In a smaller fleet an honest outlier weighs more. Its move is still reported, but is fatal only further out.
LARGE_FLEET, WIDEST = 100_000, 3.0


def decode_guarded(estimator: Estimator, waves: Sequence[Wave]) -> Estimate:
    """The method's estimate, with a finding if it rests on one group of workers.

    A study that expects faulty workers first leaves out the groups that are far from the rest.
    """
    estimate, dropped = estimator.decode(waves), 0
    for _ in range(ROUNDS if estimator.plan.study.faulty else 0):  # the worst groups can hide the next worst
        shifts = _shifts(waves, estimate)
        if shifts is None or not (outlying := _outlying(shifts)).any():
            break
        waves, dropped = _without(waves, outlying), dropped + int(outlying.sum())
        estimate = estimator.decode(waves)
    findings = [*estimate.findings, *_influence(estimator, waves, estimate)]
    if dropped:
        message = f"{dropped} groups of workers were far from the rest, and were left out"
        findings.append(Finding("outlying-groups", message, fatal=False))
    return replace(estimate, findings=findings)


def _influence(estimator: Estimator, waves: Sequence[Wave], estimate: Estimate) -> list[Finding]:
    shifts, plan = _shifts(waves, estimate), estimator.plan
    if shifts is None:
        return []
    shares = (shifts**2 / np.maximum((shifts**2).sum(axis=0), 1e-300)).max(axis=1)
    suspects = np.argsort(-shares)[:MOST_SUSPECTS]
    moves = np.zeros(plan.frame.d)
    for group in suspects[shares[suspects] > SUSPECT**2 / (1 + SUSPECT**2)]:
        rest = estimator.decode(_without(waves, np.arange(len(shifts)) == group))
        if rest.uncertainty is not None:
            errors = np.maximum(rest.uncertainty.std_errors(plan.frame.basis), 1e-100)
            moves = np.maximum(moves, np.abs(plan.frame.basis @ (rest.point - estimate.point)) / errors)
    # The limit is 1, less what the honest workers of the same group can hide by moving the other way.
    limit = min(1 - 2 / len(shifts) ** 0.5, 0.9)
    if moves.max() < limit:
        return []
    workers, name = sum(wave.tally.workers for wave in waves), plan.model.names[moves.argmax()]
    message = f"one worker, or a few, moves {name} by {moves.max():.2g} standard errors"
    fatal = moves.max() >= np.clip(limit * (LARGE_FLEET / workers) ** 0.5, limit, WIDEST)
    return [Finding("influence", f"{message}: an outlier or a faulty device", bool(fatal))]


def _shifts(waves: Sequence[Wave], estimate: Estimate) -> Floats | None:
    """(groups, d) in the table's units, if there are enough groups to compare."""
    shifts = None if estimate.uncertainty is None else estimate.uncertainty.shifts
    workers = sum(wave.tally.workers for wave in waves)
    if shifts is None or len(shifts) < FEWEST_GROUPS or workers < FEWEST_WORKERS:
        return None
    return shifts @ waves[0].plan.frame.basis.T


def _without(waves: Sequence[Wave], chosen: Bools) -> list[Wave]:
    groups = np.unique(np.concatenate([wave.tally.groups for wave in waves]))[chosen]
    return [Wave(wave.plan, wave.tally.leaving_out(groups)) for wave in waves]


def _outlying(shifts: Floats) -> Bools:
    distances = np.abs(shifts - np.median(shifts, axis=0))
    # A high quantile, since most groups may say nothing of a rare term. It is 1.645 spreads of a normal.
    spreads = np.quantile(distances, 0.9, axis=0) / 1.645
    return np.asarray((distances > OUTLYING * spreads).any(axis=1))
