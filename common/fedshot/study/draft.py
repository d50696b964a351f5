"""[analyst] A first study from a table. It holds coarse facts about single columns, and nothing fitted."""

import math
from collections import Counter
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context, Decimal
from typing import Any

import numpy as np

from fedshot import limits
from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.models import Model, find_family
from fedshot.study import SMALLEST_FLEET, Study
from fedshot.study.file import make_study
from fedshot.study.syntax import Variable, parse_formula
from fedshot.table import Source, Table, read_table
from fedshot.table.cells import level_key, loosely, spelling
from fedshot.table.usable import UsableRows

SLIP_RATIO = 5  # a spelling this many times rarer than its look-alike is taken for a slip


def draft_study(source: Source, formula: str, **keys: Any) -> Study:
    """`keys` are the study's, and win over what the table shows. Those that are None are ignored."""
    return draft(source, formula, keys)[0]


def draft(source: Source, formula: str, keys: dict[str, Any]) -> tuple[Study, UsableRows]:
    """Also the rows as they were read, so that a rehearsal need not read them again."""
    keys = {"formula": formula} | {key: value for key, value in keys.items() if value is not None}
    # Keys for columns and counts make sense only together with the drafted ones.
    given = make_study(
        {key: value for key, value in keys.items() if not key.startswith(("columns", "max_rows"))}
    )
    parsed = parse_formula(given.formula, given.offset)
    variables = list(dict.fromkeys([parsed.response, *parsed.predictors, *parsed.roles.values()]))
    grouping = [] if given.worker_column is None else [given.worker_column]

    categories = [v for v in variables if v.category or v.equals is not None]
    table = read_table(source, [v.column for v in variables], [*(v.column for v in categories), *grouping])
    categories += [v for v in parsed.predictors if v.key == v.column and table.holds_categories(v.column)]
    if parsed.response not in categories:
        _require_numeric_response(table, parsed.response.column)
    numeric = [v for v in variables if v not in categories]
    usable = UsableRows(table, [v.column for v in numeric], [*(v.column for v in categories), *grouping])
    usable.require_rows()

    model = find_family(given.family)()
    facts: dict[str, dict[str, Any]] = {variable.key: {} for variable in variables}
    for variable in numeric:
        if variable == parsed.response:
            facts[variable.key] |= _response_facts(
                usable.response(variable.column, variable.transform, model), model
            )
        else:
            facts[variable.key] |= _numeric_facts(usable.numbers(variable.column, variable.transform))
    for variable in categories:
        facts[variable.key] |= _level_facts(usable, variable)

    drafted: dict[str, Any] = {"columns": facts, "workers": len(usable), "max_rows": 1}
    if given.worker_column is not None:
        counts = usable.labels(given.worker_column).counts()
        workers = int(np.count_nonzero(counts))
        drafted |= {
            "workers": workers,
            "mean_rows": round(len(usable) / workers, 2),
            "max_rows": int(counts.max()),
        }
    drafted["max_rows"] = max(drafted["max_rows"], math.ceil(given.mean_rows))
    if given.worker_column is None and given.has_sites and len(usable) >= SMALLEST_FLEET:
        del drafted["max_rows"]  # these rows are not the workers, and the table says nothing of other sites
    if given.sites:
        del drafted["workers"]  # the list tells their number
    if model.threshold is not None:
        drafted["threshold"] = float(
            f"{model.threshold * (facts[parsed.response.key].get('spread') or 1):.4g}"
        )
    return make_study(drafted, keys), usable


def _require_numeric_response(table: Table, column: str) -> None:
    try:
        table.numbers(column)
    except InputError as error:
        if not table.holds_categories(column):
            raise
        level = table.labels(column).texts[0][:60]
        raise InputError(f"{error}; for a yes/no outcome, write I({column} == {level!r}) ~ ...") from None


def _numeric_facts(values: Floats) -> dict[str, Any]:
    """To two significant digits of the spread, with the range rounded outward."""
    low, high = float(values.min()), float(values.max())
    spread = float(values.std())
    if low == high or not spread:
        return {"range": (low, high), "centre": low, "spread": 0.0}
    return {
        "range": (_rounded(low, spread, ROUND_FLOOR), _rounded(high, spread, ROUND_CEILING)),
        "centre": _rounded(float(values.mean()), spread),
        "spread": _rounded(spread, spread),
    }


def _response_facts(y: Floats, model: Model) -> dict[str, Any]:
    """The centre of a rare outcome or a low count keeps two digits of its own, for its logarithm matters."""
    facts, mean = _numeric_facts(y), float(y.mean())
    rarity = mean
    if model.has_binary_labels:
        facts["range"], rarity = (0.0, 1.0), min(mean, 1 - mean)
    if not model.scaled and 0 < rarity < facts["spread"]:
        facts["centre"] = _rounded(mean, rarity)
    return facts


def _rounded(value: float, scale: float, direction: str = ROUND_HALF_EVEN) -> float:
    step = Decimal(1).scaleb(math.floor(math.log10(scale)) - 1)
    return float(Decimal(repr(value)).quantize(step, direction, Context(prec=400))) + 0.0  # never -0.0


def _level_facts(usable: UsableRows, variable: Variable) -> dict[str, Any]:
    levels = variable.levels or _find_levels(usable, variable)
    counts = np.bincount(usable.level_codes(variable.column, levels), minlength=len(levels))
    return {"levels": list(levels), "counts": counts.tolist()}


def _find_levels(usable: UsableRows, variable: Variable) -> list[str]:
    """Sorted as statsmodels sorts them: by value if all are numbers, and otherwise as text."""
    labels = usable.labels(variable.column)
    counts = labels.counts()
    where = f"{usable.table.name}, column {variable.column!r}"
    if np.count_nonzero(counts) > limits.MAX_LEVELS:
        raise InputError(
            f"{where}: a category has at most {limits.MAX_LEVELS:,} levels, and this one has "
            f"{np.count_nonzero(counts):,}, such as {labels.texts[counts.argmax()][:60]!r}"
        )
    advice = f"correct it, or list both as in C({variable.column}, levels=[...])"
    spellings: dict[Decimal | str, str] = {}
    rows: Counter[str] = Counter()
    for code in np.flatnonzero(counts).tolist():
        key = level_key(text := labels.texts[code])
        if isinstance(key, str):
            text = key
        elif usable.table.mark == ",":
            text = text.replace(",", ".")
        level = spellings.setdefault(key, text)
        if key and spelling(text) != spelling(level):  # 0 and -0 are one level
            raise InputError(f"{where}: {text!r} is the same number as {level!r}; {advice}")
        rows[level] += int(counts[code])
    if labels.declared:
        return list(rows)

    commonest: dict[str, str] = {}
    for level, count in rows.most_common():
        usual = commonest.setdefault(_look(level), level)
        if rows[usual] >= SLIP_RATIO * count:
            raise InputError(f"{where}: {level!r} looks like a slip for {usual!r}; {advice}")
    return sorted(rows, key=level_key if all(isinstance(key, Decimal) for key in spellings) else str)


def _look(level: str) -> str:
    """Equal for levels that could be slips for each other. A minus sign, as in the grade A-, is no slip."""
    has_sign = level.startswith("-") or level.endswith("-")
    return level if has_sign else loosely(level.rstrip("."))
