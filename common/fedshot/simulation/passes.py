"""Passes over a synthetic fleet in bounded memory: its signals, and its pooled fit."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fedshot.arrays import Floats
from fedshot.methods import build_estimator
from fedshot.protocol.driver import rehearsal_secret, run_waves
from fedshot.protocol.estimator import Estimator, Wave
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import encode_batch, tally_payloads
from fedshot.protocol.tally import Tally
from fedshot.simulation.fleet import SyntheticFleet
from fedshot.system.pool import HERE, Pool

BATCH_VALUES = 1 << 16  # numbers drawn or encoded at once: they stay in cache
TASK_VALUES = 1 << 23  # numbers drawn in one task
TASK_BYTES = 1 << 25  # of its payloads
NEWTON_PASSES = 30
POOLED_TOLERANCE = 0.01  # of the last step, relative to the pooled fit's error; what remains is far less


def send_signals(
    fleet: SyntheticFleet,
    plan: Plan,
    pool: Pool = HERE,
    chunk: int | None = None,
    advance: Callable[[int], None] = lambda workers: None,
) -> list[Wave]:
    """Every plan of the study with its tally. A task takes `chunk` workers, which changes no result."""

    def collect(estimator: Estimator, low: float) -> Tally:
        most = min(TASK_VALUES // (fleet.n * (fleet.d + 1)), TASK_BYTES // estimator.layout.bytes)
        # A wave takes only some of a task's workers, but each has to be asked for its turn.
        size = chunk or max(1, min(int(most / max(estimator.plan.admit - low, 1e-9)), TASK_VALUES // 4))
        tasks = (partial(_tally, fleet, estimator.plan.data, low, *span) for span in _spans(0, fleet.m, size))
        total = Tally.empty()
        for tally in pool.run(tasks):
            total += tally
            advance(tally.workers)
        return total

    return run_waves(plan, collect)


def _tally(fleet: SyntheticFleet, plan_data: bytes, low: float, first: int, stop: int) -> Tally:
    """Of the workers in this span whose turn it is. No other's rows are drawn."""
    plan = Plan.from_bytes(plan_data)
    estimator = build_estimator(plan)
    workers, keys = np.arange(first, stop), fleet.keys(first, stop)
    if low > 0 or plan.admit < 1:
        turns = plan.noise(keys).turns()
        admitted = (low <= turns) & (turns < plan.admit)
        workers, keys = workers[admitted], keys[admitted]
    payloads = np.empty((len(keys), estimator.layout.bytes), np.uint8)
    size = 4 * BATCH_VALUES // max(4 * fleet.n * (fleet.d + 1), len(estimator.layout.sizes))
    for a, b in _spans(0, len(keys), size):
        secret = rehearsal_secret(plan, keys[a:b])
        payloads[a:b] = encode_batch(estimator, fleet.batch(workers[a:b]), keys[a:b], secret)
    return tally_payloads(estimator, payloads, keys)


def pooled_minimiser(fleet: SyntheticFleet, plan: Plan, pool: Pool = HERE) -> Floats:
    """The fit on all the fleet's rows, by Newton's method from the true minimiser. Each step is one pass."""
    frame = plan.frame
    point = truth = frame.points(fleet.minimiser)
    spans = list(_spans(0, fleet.m, TASK_VALUES // (fleet.n * (fleet.d + 1))))
    for _ in range(NEWTON_PASSES):
        sums = sum(pool.run(partial(_derivatives, fleet, plan.data, point, *span) for span in spans))
        means = np.asarray(sums) / fleet.m
        gradient = means[0] + frame.penalty.gradient(point)
        step = np.linalg.lstsq(means[1:] + frame.penalty.curvature, gradient)[0]
        if frame.loss.quadratic:
            return frame.coefficients(point - step)
        point = point - step / max(1, np.abs(step).max())
        if np.linalg.norm(step) <= POOLED_TOLERANCE * np.linalg.norm(point - truth):
            break
    return frame.coefficients(point)


def _derivatives(fleet: SyntheticFleet, plan_data: bytes, point: Floats, first: int, stop: int) -> Floats:
    """(1 + d, d) the sums of these workers' gradients and curvatures."""
    frame, sums = Plan.from_bytes(plan_data).frame, np.zeros((1 + fleet.d, fleet.d))
    for a, b in _spans(first, stop, BATCH_VALUES // (fleet.n * (fleet.d + 1))):
        objective = frame.objectives(fleet.rows(a, b).pooled())
        sums += (b - a) * np.vstack([objective.gradient(point), objective.curvature(point)[0]])
    return sums


def _spans(first: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    size = max(size, 1)
    return ((start, min(start + size, stop)) for start in range(first, stop, size))
