"""[analyst] Rehearsals on a table's rows: one study, or a sweep over budgets and fleet sizes."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fedshot.arrays import Floats, Ids
from fedshot.errors import InputError
from fedshot.inference.pooled import pooled_fit
from fedshot.methods import build_estimator
from fedshot.methods.planning import first_plan
from fedshot.models.rows import Rows
from fedshot.protocol.driver import TablePopulation, rehearse
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import WorkerRows
from fedshot.protocol.solution import Finding
from fedshot.results.decoding import decode_result
from fedshot.results.result import Result
from fedshot.results.summary import distance
from fedshot.system.progress import Advance, ignore_progress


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


def rehearse_table(plan: Plan, rows: Rows, ids: Ids, advance: Advance = ignore_progress) -> Result:
    workers = TablePopulation(rows, worker_keys(ids))
    result = decode_result(rehearse(build_estimator(plan), workers, advance=advance))
    answered = rows.counts[rows.abstentions == 0] if result.abstained else rows.counts
    return replace(result, rows=int(answered.sum()))


def with_pooled(result: Result, plan: Plan, rows: Rows) -> Result:
    """The result beside the fit on all rows in one place."""
    # From the middle of wide ranges, a loss such as Huber's has no curvature to follow.
    start = np.array(list(result.estimate.values())) if result.reliable else None
    if (found := pooled_fit(plan, rows, start)) is None:
        message = "the pooled fit does not converge either, so there is nothing to compare with"
        return replace(result, findings=[*result.findings, Finding("no-pooled-fit", message, fatal=False)])
    pooled, errors = map(plan.named, found)
    return replace(result, pooled=pooled, pooled_std_error=errors)


def sweep_table(
    plan: Plan, table: WorkerRows, grid: Sequence[tuple[int, int | None]], repeats: int, advance: Advance
) -> list[Trial]:
    """A trial for each fleet size and budget of the grid."""
    largest = max(size for size, _ in grid)
    if largest > len(table.ids):
        raise InputError(f"a fleet of {largest:,} is more than the table's {len(table.ids):,} workers")
    _, whole_errors = pooled_fit(plan, table.rows) or (None, np.zeros(plan.d))
    trials, seeds = [], range(plan.study.seed, plan.study.seed + repeats)
    for size, bits in grid:
        try:
            plans = [
                first_plan(replace(plan.study, workers=size, sites=None, bits=bits, seed=s), plan.formula)
                for s in seeds
            ]
        except InputError as refusal:
            trials.append(Trial(size, bits, refused=str(refusal)))
            advance(repeats)
            continue
        results = []
        for own in plans:
            results.append(_run(own, table, size))
            advance(1)
        trials.append(_trial(results, size, whole_errors))
    return trials


def _run(plan: Plan, table: WorkerRows, size: int) -> Result:
    chosen = np.sort(np.random.default_rng(plan.study.seed).choice(len(table.ids), size, replace=False))
    rows = table.rows if size == len(table.ids) else table.rows.select(chosen)
    return with_pooled(rehearse_table(plan, rows, table.ids[chosen]), plan, rows)


def _trial(results: list[Result], size: int, whole_errors: Floats) -> Trial:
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
