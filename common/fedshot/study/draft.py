"""[analyst] A first study from a table. It holds coarse facts about single columns, and nothing fitted."""

from collections.abc import Collection
from typing import Any

import numpy as np

from fedshot.errors import InputError
from fedshot.models import find_family
from fedshot.study import Study
from fedshot.study.draft_levels import find_levels, na_is_a_code
from fedshot.study.draft_ranges import numeric_facts, response_facts, widened
from fedshot.study.draft_workers import SeenWorkers
from fedshot.study.file import make_study, merge_keys
from fedshot.study.syntax import parse_formula
from fedshot.study.variables import Variable
from fedshot.table import Source, Table, read_table
from fedshot.table.cells import MISSING
from fedshot.table.usable import UsableRows


def draft_study(source: Source, formula: str, **keys: Any) -> Study:
    """`keys` are the study's, and win over what the table shows. Those that are None are ignored."""
    return draft(source, formula, keys)[0]


def draft(source: Source, formula: str, keys: dict[str, Any]) -> tuple[Study, UsableRows]:
    """Also the rows as they were read, so that a rehearsal need not read them again."""
    keys = {"formula": formula} | {key: value for key, value in keys.items() if value is not None}
    # Keys for columns make sense only together with the drafted ones.
    given = make_study({key: value for key, value in keys.items() if not key.startswith("columns")})
    parsed = parse_formula(given.formula, given.offset)
    variables = list(dict.fromkeys([parsed.response, *parsed.predictors, *parsed.roles.values()]))
    grouping = [] if given.worker_column is None else [given.worker_column]

    categories = [v for v in variables if v.category or v.equals is not None]
    table = read_table(source, [v.column for v in variables], [*(v.column for v in categories), *grouping])
    categories += [v for v in parsed.predictors if v.key == v.column and table.holds_categories(v.column)]
    if parsed.response not in categories:
        _require_numeric_response(table, parsed.response.column)
    numeric = [v for v in variables if v not in categories]
    facts: dict[str, dict[str, Any]] = {variable.key: {} for variable in variables}
    given_facts = merge_keys({"columns": facts}, keys)["columns"]
    declared: dict[str, set[str]] = {variable.column: set() for variable in categories}
    for variable in categories:
        declared[variable.column].update(_declared_levels(table, variable, given_facts, grouping))
    usable = UsableRows(table, [v.column for v in numeric], declared, grouping)
    usable.require_rows()

    workers = SeenWorkers.find(usable, given)
    usable.assumptions += workers.notes()
    model = find_family(given.family)()
    for variable in numeric:
        if variable == parsed.response:
            values = usable.response(variable.column, variable.transform, model)
            own = response_facts(values, model)
        else:
            values = usable.numbers(variable.column, variable.transform)
            own = numeric_facts(values)
        # Under epsilon a worker clips its values, and a wider range would only add noise.
        if workers.others_may_differ and given.epsilon is None:
            own = widened(own, values, model if variable == parsed.response else None)
        facts[variable.key] |= own
    for variable in categories:
        levels = variable.levels or find_levels(usable, variable, with_unused=workers.others_may_differ)
        rows = np.bincount(usable.level_codes(variable.column, levels), minlength=len(levels))
        facts[variable.key] |= {"levels": list(levels), "counts": rows.tolist()}

    drafted: dict[str, Any] = {"columns": facts, **workers.keys()}
    if model.threshold is not None:
        drafted["threshold"] = float(
            f"{model.threshold * (facts[parsed.response.key].get('spread') or 1):.4g}"
        )
    return make_study(drafted, keys), usable


def _declared_levels(table: Table, variable: Variable, given_facts: Any, ids: list[str]) -> Collection[str]:
    """Those that are known before the rows are counted, so that none is taken for a missing value."""
    match given_facts:
        case {variable.key: {"levels": [*listed]}}:
            return [str(level) for level in listed]
    if variable.levels is not None:
        return variable.levels
    if variable.column in ids:
        return MISSING
    named = [level for level in (variable.reference, variable.equals) if level is not None]
    return [*named, "NA"] if na_is_a_code(table.labels(variable.column)) else named


def _require_numeric_response(table: Table, column: str) -> None:
    try:
        table.numbers(column)
    except InputError as error:
        if not table.holds_categories(column):
            raise
        texts = table.labels(column).texts
        level = next(text for text in texts if text not in MISSING)[:60]
        raise InputError(f"{error}; for a yes/no outcome, write I({column} == {level!r}) ~ ...") from None
