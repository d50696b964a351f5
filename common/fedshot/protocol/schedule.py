"""[aggregator] Waves: who may answer each plan, when a plan gives way to the next, and what the next says.

Each plan is centred on the estimate from the signals before it. A worker still sends one signal. The feedback
is on the downlink, so this lies outside the model of Salehkaleybar et al., and outside their lower bound.

A worker's turn is a number in [0, 1) drawn from its id, and a plan admits the turns below its `admit`. So
each wave is a random sample of the fleet, in whatever order workers arrive.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
import numpy as np

from fedshot import limits
from fedshot.errors import InputError
from fedshot.protocol.estimator import Estimator, Wave
from fedshot.protocol.solution import Solution
from fedshot.study import Study

SMALLEST_WAVE = 5  # so that the move of a published centre does not give one worker away

# Slower growth wastes fewer signals on a poor centre, and takes more plans, each of which makes workers wait.
# These give 10 to 25 plans. tests/methods/test_real_tables.py measures the accuracy that they reach.
FIRST_SHARE = 0.002  # of a fleet; the first waves are mostly spent on finding the answer
EARLY_WORKERS = 2000  # until so many have answered, the centre still moves far
EARLY_GROWTH, GROWTH = 1.3, 1.7  # of the share admitted, from plan to plan
LATE_GROWTH = 1.25  # of the count, between new centres once everyone is admitted


def smallest_wave(study: Study) -> int:
    return 1 if study.in_turn else SMALLEST_WAVE


def first_admit(study: Study) -> float:
    if not study.downlink:
        raise InputError('waves needs a downlink; with `downlink = false` use method "surrogate"')
    if study.workers is None:
        raise InputError("waves needs `workers`, the number expected; a rough figure will do")
    return _next_admit(study, 0.0)


def _next_admit(study: Study, admit: float) -> float:
    workers = study.workers or 1
    later = admit + smallest_wave(study) / workers
    if not study.has_sites:
        growth = EARLY_GROWTH if admit * workers < EARLY_WORKERS else GROWTH
        later = max(later, admit * growth, FIRST_SHARE)
    left_over = (1 - later) * workers
    return 1.0 if left_over < smallest_wave(study) / 2 else later


def most_answers(workers: int, earlier: int) -> int:
    """How many of these workers should answer one plan, after `earlier` have answered others.

    Waves grow more slowly than this. But one early worker can use them up by waiting, and the fleet that
    comes after it would then spend all its signals on a plan that knows nothing of it. So at most half a
    percent of them, or 32, answer at first: enough for a new centre, and little to lose.
    """
    return max(32, workers // 200, earlier)


def is_due(estimator: Estimator, counts: Sequence[int], quiet: float) -> bool:
    """Whether the latest plan should give way to the next.

    `counts` has the signals so far of each plan. `quiet` is the seconds since the latest signal, plan or
    first request to wait, and 0 while no worker is waiting.
    """
    plan, study, total = estimator.plan, estimator.plan.study, sum(counts)
    if not estimator.method.in_waves or plan.wave + 1 >= limits.MAX_PLANS:
        return False
    can_recentre = total - estimator.informed >= smallest_wave(study)
    if plan.admit == 1:  # all turns have come, but those who are late still gain from a better centre
        return (can_recentre and total >= estimator.informed * LATE_GROWTH) or quiet >= study.patience
    # Ending on the count alone would leave out whoever arrives last, who may differ from the rest. So a count
    # within two standard deviations of the expected one only shortens the wait.
    expected = plan.admit * (study.workers or 1)
    is_full = can_recentre and total >= expected - 2 * expected**0.5
    return quiet >= study.patience / (10 if is_full else 1)


def next_estimator(waves: Sequence[Wave]) -> Estimator:
    """The next plan admits more workers. It has a new centre only if enough new signals lie behind it."""
    latest, total = waves[-1].estimator, sum(wave.tally.signals for wave in waves)
    plan, settings = latest.plan, latest.plan.settings
    if total - latest.informed >= smallest_wave(plan.study):
        settings = settings | {"informed": total}
        # Abstentions end a wave like any signals, but cannot hide the answers among them.
        at_this_centre = sum(
            wave.workers for wave in waves if wave.plan.settings["centre"] == settings["centre"]
        )
        if at_this_centre >= smallest_wave(plan.study):
            settings |= msgspec.to_builtins(
                latest.statistic.recentre([wave for wave in waves if wave.workers])
            )
    admit = _next_admit(plan.study, plan.admit)
    return latest.for_plan(plan.changed(wave=plan.wave + 1, admit=admit, settings=settings))


def describe(waves: Sequence[Wave], solution: Solution) -> list[dict[str, Any]]:
    """Each centre that was answered, in the table's units. A plan that only admits more workers keeps it."""
    described: list[dict[str, Any]] = []
    for centre, group in groupby(waves, lambda wave: wave.plan.settings["centre"]):
        alike = list(group)
        counts = [wave.workers for wave in alike]
        weights = [solution.wave_weights.get(wave.plan.wave, 1.0) for wave in alike]
        described.append(
            {
                "wave": len(described),
                "workers": sum(counts),
                "weight": float(np.average(weights, weights=counts)),
                "centre": alike[0].plan.coefficients(np.array(centre)),
            }
        )
    return described
