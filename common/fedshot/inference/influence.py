"""Guards against bad workers, by solving again without some groups of them.

Any fleet's result says so if it rests on one group. A study that expects `faulty` workers also leaves out the
groups that are far from the rest. tests/inference/test_bad_workers.py checks the limits below from both
sides.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedshot.arrays import Bools, Floats
from fedshot.inference.uncertainty import leave_one_out_moves, std_errors, uncertainty_of
from fedshot.protocol.estimator import Wave
from fedshot.protocol.solution import Finding, GroupScores, Solution

# Among fewer groups or workers, honest ones move an estimate as far as the limits below.
FEWEST_GROUPS, FEWEST_WORKERS = 32, 200
OUTLYING = 6.0  # robust spreads from the median group
TRIMMINGS = 3  # the worst groups can hide the next worst
# Solving again takes time, so only a few groups are tried: those that seem to move so many standard errors.
MOST_SUSPECTS, SUSPECT_MOVE = 3, 0.4
# In a smaller fleet an honest outlier weighs more, so its move is fatal only further out, up to a point.
LARGE_FLEET, WIDEST_LIMIT = 100_000, 3.0
EXTREME_ROWS = 3.0  # times the bound on an approximation, which is weakest for the rows that carry such a fit


def solve_guarded(waves: Sequence[Wave]) -> Solution:
    """The statistic's solution from the waves that were answered, with caveats for what the guards found."""
    solution, dropped = _solve(waves), 0
    for _ in range(TRIMMINGS if waves[0].plan.study.faulty else 0):
        moves = _moves(waves, solution)
        if moves is None or not (outlying := _outlying(moves)).any():
            break
        waves, dropped = _without(waves, outlying), dropped + int(outlying.sum())
        solution = _solve(waves)
    caveats = [*solution.caveats, *(influence := _influence(waves, solution))]
    if influence:
        solution = replace(solution, approximation=EXTREME_ROWS**2 * solution.approximation)
    if dropped:
        message = f"{dropped} groups of workers were far from the rest, and were left out"
        caveats.append(Finding("outlying-groups", message, fatal=False))
    return replace(solution, caveats=caveats)


def _solve(waves: Sequence[Wave]) -> Solution:
    return waves[-1].estimator.statistic.solve(waves)


def _influence(waves: Sequence[Wave], solution: Solution) -> list[Finding]:
    moves, plan = _moves(waves, solution), waves[0].plan
    if moves is None:
        return []
    # A group that moves a coefficient by s standard errors of the others holds s²/(1 + s²) of its variance.
    variance_shares = (moves**2 / np.maximum((moves**2).sum(axis=0), 1e-300)).max(axis=1)
    suspects = np.argsort(-variance_shares)[:MOST_SUSPECTS]
    largest = np.zeros(plan.d)  # moves, in the standard errors of the fit without the group
    for group in suspects[variance_shares[suspects] > SUSPECT_MOVE**2 / (1 + SUSPECT_MOVE**2)]:
        rest = _solve(_without(waves, np.arange(len(moves)) == group))
        if uncertainty := uncertainty_of(rest):
            move = np.abs(plan.coordinates.basis @ (rest.point - solution.point))
            largest = np.maximum(largest, move / np.maximum(std_errors(plan, uncertainty), 1e-100))

    # The limit is 1, less what the honest workers of the same group can hide by moving the other way.
    limit = min(1 - 2 / len(moves) ** 0.5, 0.9)
    if largest.max() < limit:
        return []
    fatal_limit = np.clip(
        limit * (LARGE_FLEET / sum(wave.workers for wave in waves)) ** 0.5, limit, WIDEST_LIMIT
    )
    message = (
        f"one worker, or a few, moves {plan.names[largest.argmax()]} by {largest.max():.2g} standard errors"
    )
    return [
        Finding("influence", f"{message}: an outlier or a faulty device", bool(largest.max() >= fatal_limit))
    ]


def _moves(waves: Sequence[Wave], solution: Solution) -> Floats | None:
    """(groups, d) without each group, in the table's units, if there are enough groups to compare."""
    scores, workers = solution.scores, sum(wave.workers for wave in waves)
    if not isinstance(scores, GroupScores) or len(scores.values) < FEWEST_GROUPS or workers < FEWEST_WORKERS:
        return None
    return leave_one_out_moves(solution, scores) @ waves[0].plan.coordinates.basis.T


def _without(waves: Sequence[Wave], chosen: Bools) -> list[Wave]:
    groups = np.unique(np.concatenate([wave.tally.groups for wave in waves]))[chosen]
    rest = (Wave(wave.estimator, wave.tally.leaving_out(groups)) for wave in waves)
    return [wave for wave in rest if wave.workers]


def _outlying(moves: Floats) -> Bools:
    distances = np.abs(moves - np.median(moves, axis=0))
    # A high quantile, since most groups may say nothing of a rare term. It is 1.645 spreads of a normal.
    spreads = np.quantile(distances, 0.9, axis=0) / 1.645
    return np.asarray((distances > OUTLYING * spreads).any(axis=1))
