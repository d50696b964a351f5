"""[worker] A table to the rows that a plan describes: a design matrix, and the model's other columns."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats, Ids, Ints, Words
from fedshot.errors import InputError
from fedshot.models.rows import Rows
from fedshot.protocol.digests import worker_digests
from fedshot.protocol.plan import Plan
from fedshot.study.declared import marginal
from fedshot.study.terms import Factor
from fedshot.table import Source, read_table
from fedshot.table.usable import UsableRows

BLOCK_CELLS = 1 << 17  # of the design matrix, filled at once: the block stays in cache


@dataclass(frozen=True)
class WorkerRows:
    rows: Rows
    ids: Ids
    dropped: int  # rows
    note: str  # on the dropped rows, and on values that may be mistakes; often empty
    digests: Words | None = None  # of each worker's rows, where they were asked for


def read_rows(
    source: Source,
    plan: Plan,
    worker_column: str | None = None,
    *,
    one_worker: bool = False,
    with_digests: bool = False,
) -> WorkerRows:
    """Rows grouped by worker, in order of first appearance.

    Without a worker column each row is a worker, with its row number as id, unless `one_worker` has them all.
    """
    formula, response = plan.formula, plan.formula.response
    grouping = [] if one_worker or worker_column is None else [worker_column]
    usable = read_factors(source, plan, formula.factors, grouping)
    usable.require_rows()

    order: Ints | slice = slice(None)
    if one_worker:
        ids, counts = np.array([b""]), np.array([len(usable)])
    elif worker_column is None:
        ids, counts = _row_numbers(usable.index + 1), np.ones(len(usable), np.int64)
    else:
        workers, ids = usable.workers(worker_column)
        order = np.argsort(workers.astype(np.min_scalar_type(len(ids))), kind="stable")
        counts = np.bincount(workers)

    values = _evaluate(usable, plan, (factor for factor in formula.factors if factor != response))
    if response.level is None:
        values[response] = usable.response(response.column, response.transform, plan.model)
    else:
        values |= _evaluate(usable, plan, [response])
    for factor, own in values.items():
        _check_range(usable, plan, factor, own)

    values = {factor: own[order] for factor, own in values.items()}
    # A column may still be the memory of the caller's table, which may change while the rows are kept.
    columns: dict[str, Floats] = {
        role: np.array(values[factor], np.float64) for role, factor in formula.roles.items()
    }
    rows = Rows(_matrix(plan, values, len(usable)), columns, counts)
    digests = None
    if with_digests:
        # Of the values as read: the last bit of a logarithm differs from one processor to the next.
        as_read = [
            values[factor] if _is_exact(factor) else usable.table.numbers(factor.column)[usable.index[order]]
            for factor in formula.factors
        ]
        digests = worker_digests(as_read, rows.starts)
    return WorkerRows(rows, ids, usable.dropped, usable.note, digests)


def linear_predictor(source: Source, plan: Plan, coefficients: Floats) -> Floats:
    """For each row of a table that needs no response. NaN where a value is missing."""
    factors = plan.formula.predictors
    usable = read_factors(source, plan, factors or [plan.formula.response], [])
    values = _evaluate(usable, plan, factors)
    eta = np.full(len(usable.table), np.nan)
    offset = values[plan.formula.offset] if plan.formula.offset else 0.0
    eta[usable.index] = _matrix(plan, values, len(usable)) @ coefficients + offset
    return eta


def read_factors(source: Source, plan: Plan, factors: list[Factor], grouping: list[str]) -> UsableRows:
    """The columns behind these factors, and any that group the rows."""
    numbers = dict.fromkeys(factor.column for factor in factors if factor.level is None)
    levels = {factor.column: _levels(plan, factor) for factor in factors if factor.level is not None}
    return UsableRows(read_table(source, numbers, [*levels, *grouping]), numbers, levels, grouping)


def _levels(plan: Plan, factor: Factor) -> tuple[str, ...]:
    column = plan.study.columns.get(factor.variable)
    if column is None or column.levels is None or factor.level not in column.levels:
        raise InputError(f"not a valid plan: {factor.variable!r} has no level {factor.level!r}")
    return column.levels


def _evaluate(usable: UsableRows, plan: Plan, factors: Iterable[Factor]) -> dict[Factor, np.ndarray]:
    """Floats for a number, and booleans for a level."""
    codes: dict[str, Ints] = {}
    values: dict[Factor, np.ndarray] = {}
    for factor in factors:
        if factor.level is None:
            values[factor] = usable.numbers(factor.column, factor.transform)
            continue
        levels = _levels(plan, factor)
        if factor.variable not in codes:
            codes[factor.variable] = usable.level_codes(factor.column, levels)
        values[factor] = codes[factor.variable] == levels.index(factor.level)
    return values


def _is_exact(factor: Factor) -> bool:
    return factor.level is not None or factor.transform == "identity"


def _check_range(usable: UsableRows, plan: Plan, factor: Factor, values: Floats) -> None:
    if factor.level is not None:
        return
    low, high = marginal(plan.study, factor)[:2]
    if values.min() < low or values.max() > high:
        row = np.argmax((values < low) | (values > high))
        problem = (
            f"{factor.variable} is {values[row]:.12g}, outside the study's range of {low:.12g} to {high:.12g}"
        )
        raise usable.error(factor.column, row, problem)


def _matrix(plan: Plan, values: dict[Factor, np.ndarray], rows: int) -> Floats:
    terms = [[values[factor] for factor in term.factors] for term in plan.formula.terms]
    x = np.empty((rows, len(terms)))
    size = BLOCK_CELLS // len(terms)
    for first in range(0, rows, size):
        part = slice(first, min(first + size, rows))
        block = np.ones((len(terms), part.stop - first))
        for column, factors in zip(block, terms, strict=True):
            for factor in factors:
                column *= factor[part]
        x[part] = block.T
    return x


def _row_numbers(numbers: Ints) -> Ids:
    """Rising numbers in decimal; ten times as fast as numpy's own conversion."""
    width = len(str(numbers[-1]))
    text = np.zeros((len(numbers), width), np.uint8)
    for digits in range(1, width + 1):
        part = slice(*np.searchsorted(numbers, [10 ** (digits - 1), 10**digits]))
        rest = numbers[part]
        for place in reversed(range(digits)):
            higher = rest // 10
            text[part, place], rest = rest - 10 * higher + ord("0"), higher
    return text.view(f"S{width}")[:, 0]
