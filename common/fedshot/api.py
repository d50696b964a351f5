"""[analyst] From a formula and a table to a result, in memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec

from fedshot import limits
from fedshot.errors import InputError
from fedshot.methods import methods_named
from fedshot.methods.planning import first_plan
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import WorkerRows, read_rows
from fedshot.results.fit import Fit
from fedshot.results.rounds import next_plan
from fedshot.simulation.on_tables import Trial, rehearse_table, sweep_table, with_pooled
from fedshot.study import Study
from fedshot.study.draft import draft
from fedshot.study.file import make_study
from fedshot.study.formula import expand_formula
from fedshot.system.progress import Advance, ignore_progress
from fedshot.table import Source

# Called with a description and a total; the context gives a function that takes the steps just done.
Progress = Callable[[str, int | None], AbstractContextManager[Advance]]


def no_progress(description: str, total: int | None) -> AbstractContextManager[Advance]:
    return nullcontext(ignore_progress)


def fit(
    formula: str | Study,
    data: Source,
    *,
    family: str | None = None,
    worker_column: str | None = None,
    rounds: int = 1,
    progress: Progress = no_progress,
    **keys: Any,
) -> Fit:
    """Rehearse a study on one table, through the same plans and packed bits as a deployment.

    `data` is a path, a pandas, polars or Arrow table, or a dict of arrays. Without a worker column each row
    is a worker. `keys` are any other keys of the study file, such as `method`, `bits` or `epsilon`. A study
    may take the formula's place; otherwise one is drafted from the table. In each of several `rounds`, every
    worker sends again from the same rows.
    """
    if not 1 <= rounds <= limits.MAX_ROUNDS:
        raise InputError(f"rounds must be from 1 to {limits.MAX_ROUNDS}")
    with progress("Reading", None):
        plan, workers = prepare(formula, data, keys | {"family": family, "worker_column": worker_column})
    with progress("Encoding", rounds * len(workers.ids)) as advance:
        result = rehearse_table(plan, workers.rows, workers.ids, advance)
        for _ in range(rounds - 1):
            plan = next_plan(plan, result)
            result = rehearse_table(plan, workers.rows, workers.ids, advance)
    result = msgspec.structs.replace(result, dropped=workers.dropped)
    return Fit(result, plan, lambda: with_pooled(result, plan, workers.rows), workers.dropped, workers.note)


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
    grid = [
        (size, bits) for size in fleet_sizes or [len(table.ids)] for bits in budgets or (plan.study.bits,)
    ]
    with progress("Sweeping", len(grid) * repeats) as advance:
        return sweep_table(plan, table, grid, repeats, advance)


def plan_study(study: Study) -> Plan:
    """The study's first plan. A study that cannot work is refused here."""
    return first_plan(study, expand_formula(study))


def prepare(formula: str | Study, data: Source, keys: dict[str, Any]) -> tuple[Plan, WorkerRows]:
    if keys.get("method") not in (None, "auto"):
        methods_named(str(keys["method"]))  # a misspelt one is refused before a large table is read
    if isinstance(formula, Study):
        study = make_study(msgspec.json.decode(msgspec.json.encode(formula)), keys)
    else:
        study, usable = draft(data, formula, keys)
        data = usable.table
    plan = plan_study(study)
    return plan, read_rows(data, plan, study.worker_column)
