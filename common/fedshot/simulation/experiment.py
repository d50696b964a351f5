"""Experiments: a method on many instances of a problem, beside the pooled fit on the same rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.inference.pooled import PooledLoss
from fedshot.methods import build_estimator
from fedshot.protocol.driver import TASK_VALUES, rehearse
from fedshot.protocol.plan import Plan
from fedshot.results.decoding import decode_result
from fedshot.results.result import Result
from fedshot.simulation.fleet import SyntheticFleet
from fedshot.system.pool import HERE, Pool
from fedshot.system.progress import Advance, ignore_progress

MAX_INSTANCES = 10**6
POOLED_LAST_STEP = 0.02  # standard errors; what remains after it is far less
QUICK_VALUES = 1 << 20  # work that ends before other processes could start


@dataclass(frozen=True)
class Experiment:
    problem: str
    method: str
    m: int
    n: int = 1
    d: int = 2
    bits: int | None = None  # the method's own default
    instances: int = 1
    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)  # other keys of the study file

    def fleet(self, instance: int = 0) -> SyntheticFleet:
        return SyntheticFleet(self.problem, self.m, self.n, self.d, self.seed, instance)

    def plan(self, instance: int = 0) -> Plan:
        return self.fleet(instance).plan(**{"method": self.method, "bits": self.bits, **self.settings})

    @property
    def values(self) -> int:
        """The numbers drawn for one instance."""
        return self.m * self.n * (self.d + 1)


class Summary(Struct, frozen=True):
    """An error is the Euclidean distance to the minimiser of the expected loss."""

    problem: str
    method: str
    m: int
    n: int
    d: int
    bits: int
    max_payload_bits: int
    instances: int
    seed: int
    mean_error: float
    mean_error_se: float | None  # its standard error over instances
    pooled_error: float
    coverage: float | None  # share of 95% intervals that hold the minimiser
    reliable: float  # share of instances


@dataclass(frozen=True)
class Instance:
    """One draw of θ* and the rows, and what the method made of it."""

    result: Result
    error: float
    pooled_error: float
    covered: list[bool]


def simulate(
    experiments: Sequence[Experiment],
    pool: Pool = HERE,
    chunk: int | None = None,
    advance: Advance = ignore_progress,
) -> list[Summary]:
    """The same numbers for a seed, whatever the pool and the chunk."""
    for experiment in experiments:  # refuse before any work is done
        if not 1 <= experiment.instances <= MAX_INSTANCES:
            raise InputError(f"instances must be between 1 and {MAX_INSTANCES}, not {experiment.instances}")
        if fixed := {"formula", "family", "offset", "ridge"} & experiment.settings.keys():
            raise InputError(f"`{fixed.pop()}` belongs to the problem, and cannot be set")
        experiment.plan()
    if pool.local and sum(e.values * e.instances for e in experiments) < QUICK_VALUES:
        pool = HERE
    summaries: list[Summary] = []
    pooled_errors: dict[str, float] = {}
    for experiment in experiments:
        rows = repr(replace(experiment, method="", bits=None))  # methods and budgets share their pooled fit
        runs = list(_instances(experiment, rows not in pooled_errors, pool, chunk, advance))
        pooled_errors.setdefault(rows, float(np.mean([run.pooled_error for run in runs])))
        summaries.append(_summarise(experiment, runs, pooled_errors[rows]))
    return summaries


def run_instance(
    experiment: Experiment,
    instance: int,
    pooled: bool = True,
    pool: Pool = HERE,
    chunk: int | None = None,
    advance: Advance = ignore_progress,
) -> Instance:
    fleet, plan = experiment.fleet(instance), experiment.plan(instance)
    result = decode_result(rehearse(build_estimator(plan), fleet, pool=pool, chunk=chunk, advance=advance))
    truth = fleet.minimiser
    intervals = result.interval.values() if result.interval else ()
    return Instance(
        result,
        error=float(np.linalg.norm(list(result.estimate.values()) - truth)),
        pooled_error=float(np.linalg.norm(pooled_minimiser(fleet, plan, pool) - truth)) if pooled else np.nan,
        covered=[bool(low <= value <= high) for (low, high), value in zip(intervals, truth, strict=False)],
    )


def pooled_minimiser(fleet: SyntheticFleet, plan: Plan, pool: Pool = HERE) -> Floats:
    """The fit on all the fleet's rows. Each step draws them again, so it starts from the true minimiser."""
    rows = fleet.m * fleet.n
    loss = PooledLoss(plan=plan, source=fleet.rows, workers=fleet.m, rows=rows, pool=pool)
    # A step of one standard error has a decrement of about 1/rows.
    point = loss.minimiser(plan.coordinates.point(fleet.minimiser), tolerance=POOLED_LAST_STEP**2 / rows)
    return plan.coordinates.coefficients(point)


def _instances(
    experiment: Experiment, pooled: bool, pool: Pool, chunk: int | None, advance: Advance
) -> Iterator[Instance]:
    """A task is a whole instance where they are small, and a chunk of workers where they are large."""
    instances = range(experiment.instances)
    if experiment.instances > 1 and experiment.values <= TASK_VALUES and chunk is None:
        for run in pool.run(partial(run_instance, experiment, instance, pooled) for instance in instances):
            advance(experiment.m)
            yield run
    else:
        yield from (
            run_instance(experiment, instance, pooled, pool, chunk, advance) for instance in instances
        )


def _summarise(experiment: Experiment, runs: list[Instance], pooled_error: float) -> Summary:
    errors = np.array([run.error for run in runs])
    covered = [hit for run in runs for hit in run.covered]
    return Summary(
        problem=experiment.problem,
        method=runs[0].result.method,
        m=experiment.m,
        n=experiment.n,
        d=experiment.d,
        bits=runs[0].result.bits,
        max_payload_bits=max(run.result.max_payload_bits for run in runs),
        instances=len(runs),
        seed=experiment.seed,
        mean_error=float(errors.mean()),
        mean_error_se=float(errors.std(ddof=1) / len(errors) ** 0.5) if len(errors) > 1 else None,
        pooled_error=pooled_error,
        coverage=float(np.mean(covered)) if covered else None,
        reliable=float(np.mean([run.result.reliable for run in runs])),
    )
