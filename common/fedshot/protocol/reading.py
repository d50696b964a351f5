"""[worker] A table to the rows that a plan describes: a design matrix, and the model's other columns."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats, Ids, Ints, Words
from fedshot.errors import InputError
from fedshot.models.rows import Abstention, Rows
from fedshot.protocol.digests import worker_digests
from fedshot.protocol.outside import OutsideRows
from fedshot.protocol.plan import Plan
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
    if one_worker and usable.dropped and not len(usable) and not plan.study.has_sites:
        return _without_rows(plan, usable)
    usable.require_rows()

    order: Ints | slice = slice(None)
    dropped = None
    if one_worker:
        ids, counts, dropped = np.array([b""]), np.array([len(usable)]), np.array([usable.dropped])
    elif worker_column is None:
        ids, counts = _row_numbers(usable.index + 1), np.ones(len(usable), np.int64)
    else:
        workers, ids = usable.workers(worker_column)
        order = np.argsort(workers.astype(np.min_scalar_type(len(ids))), kind="stable")
        counts = np.bincount(workers)
        dropped = usable.dropped_by_worker(worker_column, workers) if usable.dropped else None

    outside = OutsideRows(usable, plan)
    values = _evaluate(usable, plan, (factor for factor in formula.factors if factor != response), outside)
    if response.level is None:
        values[response] = usable.response(response.column, response.transform, plan.model)
    else:
        values |= _evaluate(usable, plan, [response], outside)
    for factor, own in values.items():
        if factor.level is None:
            outside.check_range(factor, own)
    abstentions = outside.abstentions(order, np.cumsum(counts) - counts)

    values = {factor: own[order] for factor, own in values.items()}
    # A column may still be the memory of the caller's table, which may change while the rows are kept.
    columns: dict[str, Floats] = {
        role: np.array(values[factor], np.float64) for role, factor in formula.roles.items()
    }
    rows = Rows(_matrix(plan, values, len(usable)), columns, counts, dropped, abstentions)
    if abstentions is not None:
        rows.x[outside.without_level[order]] = 0  # such a row adds nothing to any gradient
        count = np.count_nonzero(abstentions)
        fate = "any signal is clipped to fit" if plan.study.epsilon else "such a worker abstains if it can"
        usable.assumptions.append(
            f"{count:,} worker(s) lie outside the study, and {fate}: {outside.first_fault}"
        )
    digests = None
    if with_digests:
        # Of the values as read: the last bit of a logarithm differs from one processor to the next.
        as_read = [
            values[factor] if _is_exact(factor) else usable.table.numbers(factor.column)[usable.index[order]]
            for factor in formula.factors
        ]
        digests = worker_digests(as_read, rows.starts)
        if plan.study.has_sites and dropped is not None:  # their signals count these too
            digests += dropped.astype(np.uint64)
    return WorkerRows(rows, ids, usable.dropped, usable.note, digests)


def _without_rows(plan: Plan, usable: UsableRows) -> WorkerRows:
    """A worker that abstains. It has one row of zeros, which adds nothing to any gradient."""
    columns: dict[str, Floats] = {role: np.zeros(1) for role in plan.formula.roles}
    rows = Rows(np.zeros((1, plan.d)), columns, np.array([1]), abstentions=np.array([Abstention.NO_ROWS]))
    note = f"{usable.note}; no row is left, so this worker's signal adds nothing to the fit"
    return WorkerRows(rows, np.array([b""]), usable.dropped, note, digests=np.zeros(1, np.uint64))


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


def _evaluate(
    usable: UsableRows, plan: Plan, factors: Iterable[Factor], outside: OutsideRows | None = None
) -> dict[Factor, np.ndarray]:
    """Floats for a number, and booleans for a level. An unknown level is an error, or goes to `outside`."""
    codes: dict[str, Ints] = {}
    values: dict[Factor, np.ndarray] = {}
    for factor in factors:
        if factor.level is None:
            values[factor] = usable.numbers(factor.column, factor.transform)
            continue
        levels = _levels(plan, factor)
        if factor.variable not in codes and outside is None:
            codes[factor.variable] = usable.level_codes(factor.column, levels)
        elif factor.variable not in codes and outside is not None:
            codes[factor.variable] = usable.level_places(factor.column, levels)
            outside.check_levels(factor.column, levels, codes[factor.variable])
        values[factor] = codes[factor.variable] == levels.index(factor.level)
    return values


def _is_exact(factor: Factor) -> bool:
    return factor.level is not None or factor.transform == "identity"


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
