"""A whole study in memory, through the same plans and packed bits as a deployment."""

import math
from collections.abc import Callable

import numpy as np

from fedshot.arrays import Ints, Words
from fedshot.methods import build_estimator
from fedshot.models.rows import Rows
from fedshot.protocol.estimator import Estimator, Wave
from fedshot.protocol.noise import Noise, Secret
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import encode_rows, tally_payloads
from fedshot.protocol.tally import Tally

PRIVATE_STREAM = 1 << 31
CHUNK_WORKERS = 1 << 17


def rehearsal_secret(plan: Plan, keys: Words) -> Secret:
    """Private noise that repeats with the seed. Only for signals that never leave this process."""
    return Noise.seeded(plan.study.seed, keys).stream(PRIVATE_STREAM)


def run_waves(plan: Plan, collect: Callable[[Estimator, float], Tally]) -> list[Wave]:
    """Every plan in turn. `collect(estimator, low)` tallies the workers with low <= turn < plan.admit."""
    waves: list[Wave] = []
    while True:
        estimator = build_estimator(plan)
        waves.append(Wave(plan, collect(estimator, waves[-1].plan.admit if waves else 0.0)))
        if plan.admit >= 1 or not estimator.due([wave.tally.workers for wave in waves], math.inf):
            return waves
        plan = estimator.next_plan(waves)


def rehearse(
    plan: Plan, rows: Rows, keys: Words, advance: Callable[[int], None] = lambda workers: None
) -> list[Wave]:
    """Workers arrive in the table's order, and those told to wait come back for a later plan."""
    turns = plan.noise(keys).turns()

    def signals_of(estimator: Estimator, workers: Ints) -> Tally:
        own = rows if len(workers) == len(keys) else rows.select(workers)
        payloads = encode_rows(estimator, own, keys[workers], lambda keys: rehearsal_secret(plan, keys))
        advance(len(workers))
        return tally_payloads(estimator, payloads, keys[workers])

    def collect(estimator: Estimator, low: float) -> Tally:
        admitted = np.flatnonzero((low <= turns) & (turns < estimator.plan.admit))
        chunks = (admitted[first : first + CHUNK_WORKERS] for first in range(0, len(admitted), CHUNK_WORKERS))
        return sum((signals_of(estimator, workers) for workers in chunks), Tally.empty())

    return run_waves(plan, collect)
