"""A whole study with no network: every worker takes its steps, and the aggregator takes its own.

`fit` runs this on a table's rows and `simulate` on synthetic ones. Every signal is really packed and
unpacked.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np

from fedshot.arrays import Floats, Ints, Words, spans
from fedshot.models.rows import Batch, Rows
from fedshot.protocol import schedule
from fedshot.protocol.estimator import Estimator, Wave
from fedshot.protocol.noise import REHEARSAL_SECRET_STREAM, Secret
from fedshot.protocol.plan import Plan
from fedshot.protocol.steps import TALLIED_AT_ONCE, encode_batches, tally_payloads, workers_at_once
from fedshot.protocol.tally import Tally
from fedshot.system.pool import HERE, Pool
from fedshot.system.progress import Advance, ignore_progress

# The most of one task: numbers in its rows, and workers asked for their turn.
TASK_VALUES, TASK_WORKERS = 1 << 23, 1 << 21


class Population(Protocol):
    """The workers of a rehearsal, numbered from 0."""

    def __len__(self) -> int: ...

    def keys(self, first: int, stop: int) -> Words: ...

    def turns(self, plan: Plan, first: int, stop: int) -> Floats:
        """`plan.noise(keys).turns()`. Every wave asks again."""

    def batches(self, workers: Ints, most_workers: int) -> Iterator[tuple[Ints, Batch]]:
        """The rows of these workers, as `Rows.batches` gives them."""


def rehearse(
    estimator: Estimator,
    population: Population,
    *,
    pool: Pool = HERE,
    chunk: int | None = None,
    advance: Advance = ignore_progress,
) -> list[Wave]:
    """Every plan of the study with its tally. A task takes `chunk` workers, which changes no result."""

    def collect(estimator: Estimator, earlier_admit: float) -> Tally:
        size = chunk or _task_size(estimator, share=estimator.plan.admit - earlier_admit)
        task = partial(_send_and_tally, estimator, population, earlier_admit)
        total = Tally.empty()
        for tally in pool.run(partial(task, *span) for span in spans(0, len(population), size)):
            total += tally
            advance(tally.signals)
        return total

    return run_waves(estimator, collect)


def run_waves(estimator: Estimator, collect: Callable[[Estimator, float], Tally]) -> list[Wave]:
    """`collect` tallies the workers whom a plan admits, given the share that earlier plans admitted."""
    waves = [Wave(estimator, collect(estimator, 0.0))]
    while estimator.plan.admit < 1 and schedule.is_due(
        estimator, [w.tally.signals for w in waves], quiet=math.inf
    ):
        earlier_admit, estimator = estimator.plan.admit, schedule.next_estimator(waves)
        waves.append(Wave(estimator, collect(estimator, earlier_admit)))
    return waves


def _send_and_tally(
    estimator: Estimator, population: Population, earlier_admit: float, first: int, stop: int
) -> Tally:
    """Of the workers in this span whose turn it is."""
    plan, workers, keys = estimator.plan, np.arange(first, stop), population.keys(first, stop)
    if plan.has_waves:
        turns = population.turns(plan, first, stop)
        admitted = np.flatnonzero((earlier_admit <= turns) & (turns < plan.admit))
        workers, keys = workers[admitted], keys[admitted]

    def secrets(keys: Words) -> Secret:
        """Private noise that repeats with the seed. It is only for signals that no one else sees."""
        return plan.noise(keys).stream(REHEARSAL_SECRET_STREAM)

    tally = Tally.empty()
    for start, end in spans(0, len(workers), workers_at_once(estimator, TALLIED_AT_ONCE)):
        batches = population.batches(workers[start:end], workers_at_once(estimator))
        payloads = encode_batches(estimator, batches, keys[start:end], secrets)
        tally += tally_payloads(estimator, payloads, keys[start:end])
    return tally


def _task_size(estimator: Estimator, share: float) -> int:
    """How many workers to ask, when this share of them will answer."""
    values_each = estimator.plan.study.mean_rows * (estimator.plan.d + 1)
    return int(min(TASK_VALUES / values_each / share, TASK_WORKERS))


@dataclass(frozen=True)
class TablePopulation:
    """Workers whose rows are in memory."""

    rows: Rows
    all_keys: Words
    _turns_by_seed: dict[int, Floats] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.all_keys)

    def keys(self, first: int, stop: int) -> Words:
        return self.all_keys[first:stop]

    def turns(self, plan: Plan, first: int, stop: int) -> Floats:
        if plan.study.seed not in self._turns_by_seed:
            self._turns_by_seed[plan.study.seed] = plan.noise(self.all_keys).turns()
        return self._turns_by_seed[plan.study.seed][first:stop]

    def batches(self, workers: Ints, most_workers: int) -> Iterator[tuple[Ints, Batch]]:
        return self.rows.batches(workers, most_workers)
