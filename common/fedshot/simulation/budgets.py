"""[analyst] How many bits and workers a model needs: rehearsals over budgets and fleet sizes."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fedshot.api import Progress, no_progress, prepare, rehearsed, with_pooled
from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.methods.planning import first_plan
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import WorkerRows
from fedshot.results.result import Result
from fedshot.results.summary import distance
from fedshot.study import Study
from fedshot.table import Source


class Trial(Struct, frozen=True):
    """One budget at one fleet size, over several seeds."""

    workers: int
    bits: int | None
    method: str | None = None
    median_z: float | None = None  # the distance from the pooled fit on the same workers
    worst_z: float | None = None
    reliable: int = 0  # runs
    runs: int = 0
    error_ratio: float | None = None  # standard errors, over those of the pooled fit on the whole table
    refused: str | None = None  # why the study cannot work


def sweep(
    formula: str | Study,
    data: Source,
    *,
    budgets: Sequence[int] = (),
    fleet_sizes: Sequence[int] = (),
    repeats: int = 5,
    progress: Progress = no_progress,
    **keys: Any,
) -> list[Trial]:
    """Every budget at every fleet size. A smaller fleet is a random sample of the table's workers."""
    if min([*budgets, *fleet_sizes, repeats]) < 1:
        raise InputError("budgets, fleet sizes and repeats must be at least 1")
    with progress("Reading", None):
        plan, table = prepare(formula, data, keys | ({"bits": max(budgets)} if budgets else {}))
    if max(fleet_sizes, default=0) > len(table.ids):
        raise InputError(
            f"a fleet of {max(fleet_sizes):,} is more than the table's {len(table.ids):,} workers"
        )

    whole = pooled_fit(plan, table.rows)
    grid = list(product(fleet_sizes or [len(table.ids)], budgets or (plan.study.bits,)))
    trials = []
    with progress("Sweeping", len(grid) * repeats) as advance:
        for size, bits in grid:
            results: list[Result] = []
            for seed in range(plan.study.seed, plan.study.seed + repeats):
                try:
                    own = first_plan(replace(plan.study, workers=size, bits=bits, seed=seed), plan.model)
                except InputError as refusal:
                    trials.append(Trial(size, bits, refused=str(refusal)))
                    advance(repeats - len(results))
                    break
                results.append(_run(own, table, size))
                advance(1)
            else:
                trials.append(_judge(results, size, whole[1]))
    return trials


def _run(plan: Plan, table: WorkerRows, size: int) -> Result:
    chosen = np.sort(np.random.default_rng(plan.study.seed).choice(len(table.ids), size, replace=False))
    rows = table.rows if size == len(table.ids) else table.rows.select(chosen)
    return with_pooled(rehearsed(plan, rows, table.ids[chosen]), plan, rows)


def _judge(results: list[Result], size: int, whole_errors: Floats) -> Trial:
    distances = [z for z in map(distance, results) if z is not None]
    errors = [list(result.std_error.values()) for result in results if result.std_error]
    return Trial(
        workers=size,
        bits=results[0].bits,
        method=results[0].method,
        median_z=float(np.median(distances)) if distances else None,
        worst_z=max(distances, default=None),
        reliable=sum(result.reliable for result in results),
        runs=len(results),
        error_ratio=float(np.median(errors / whole_errors)) if errors and whole_errors.all() else None,
    )
