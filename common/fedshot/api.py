"""[analyst] From a formula and a table to a result, in memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import msgspec

from fedshot.arrays import Ids
from fedshot.inference.pooled import pooled_fit
from fedshot.methods.planning import first_plan
from fedshot.models.rows import Rows
from fedshot.protocol.driver import rehearse
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import WorkerRows, read_rows
from fedshot.results.decoding import decode_result
from fedshot.results.fit import Fit
from fedshot.results.result import Result
from fedshot.study import Study
from fedshot.study.draft import draft
from fedshot.study.file import make_study
from fedshot.study.formula import parse_model
from fedshot.table import Source

# Called with a description and a total; the context gives a function that takes the steps just done.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]


def no_progress(description: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda steps: None)


def fit(
    formula: str | Study,
    data: Source,
    *,
    family: str | None = None,
    worker_column: str | None = None,
    progress: Progress = no_progress,
    **keys: Any,
) -> Fit:
    """Rehearse a study on one table, through the same plans and packed bits as a deployment.

    `data` is a path, a pandas, polars or Arrow table, or a dict of arrays. Without a worker column each row
    is a worker. `keys` are any other keys of the study file, such as `method`, `bits` or `epsilon`. A study
    may take the formula's place; otherwise one is drafted from the table.
    """
    with progress("Reading", None):
        plan, workers = prepare(formula, data, keys | {"family": family, "worker_column": worker_column})
    with progress("Encoding", len(workers.ids)) as advance:
        result = rehearsed(plan, workers.rows, workers.ids, advance)
    return Fit(result, plan, lambda: with_pooled(result, plan, workers.rows), workers.dropped, workers.note)


def plan_study(study: Study) -> Plan:
    """The study's first plan. A study that cannot work is refused here."""
    return first_plan(study, parse_model(study))


def prepare(formula: str | Study, data: Source, keys: dict[str, Any]) -> tuple[Plan, WorkerRows]:
    if isinstance(formula, Study):
        study = make_study(msgspec.json.decode(msgspec.json.encode(formula)), keys)
    else:
        study, usable = draft(data, formula, keys)
        data = usable.table
    plan = plan_study(study)
    return plan, read_rows(data, plan, study.worker_column)


def rehearsed(
    plan: Plan, rows: Rows, ids: Ids, advance: Callable[[int], None] = lambda workers: None
) -> Result:
    return decode_result(rehearse(plan, rows, worker_keys(ids), advance))


def with_pooled(result: Result, plan: Plan, rows: Rows) -> Result:
    """The result beside the fit on all rows in one place."""
    pooled, errors = map(plan.named, pooled_fit(plan, rows))
    return msgspec.structs.replace(result, pooled=pooled, pooled_std_error=errors)
