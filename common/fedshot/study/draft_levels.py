"""[analyst] The levels that a draft gives to a category."""

import re
from collections import Counter
from decimal import Decimal

import numpy as np

from fedshot import limits
from fedshot.errors import InputError
from fedshot.study.variables import Variable
from fedshot.table import notes
from fedshot.table.cells import MISSING, level_key, loosely, spelling
from fedshot.table.columns import Kind, Labels
from fedshot.table.usable import UsableRows

SLIP_RATIO = 5  # a spelling this many times rarer than its look-alike is taken for a slip
TWO_LETTER_CODE = re.compile("[A-Z]{2}")


def na_is_a_code(labels: Labels) -> bool:
    """Among AS and EU, or DE and FR, NA is North America or Namibia."""
    others = [text for text in labels.texts if text not in MISSING]
    return 2 * sum(bool(TWO_LETTER_CODE.fullmatch(text)) for text in others) > len(others)


def find_levels(usable: UsableRows, variable: Variable, *, with_unused: bool) -> list[str]:
    """In statsmodels' order: a Categorical's own, by value for numbers, and otherwise as text.

    `with_unused` keeps the levels that a Categorical lists and no row has.
    """
    labels = usable.labels(variable.column)
    counts = labels.counts()
    where = f"{usable.table.name}, column {variable.column!r}"
    if np.count_nonzero(counts) > limits.MAX_LEVELS:
        present = labels.present()
        problem = (
            f"{where}: a category has at most {limits.MAX_LEVELS:,} levels, and this one has "
            f"{len(present):,}, such as {labels.texts[counts.argmax()][:60]!r}"
        )
        causes = list(notes.dates(variable.column, present))
        if labels.kind is Kind.TEXT:
            causes += notes.numbers_as_text(variable.column, present)
        raise InputError("; ".join([problem, *causes]))
    advice = f"correct it, or list both as in C({variable.column}, levels=[...])"
    spellings: dict[Decimal | str, str] = {}
    rows: Counter[str] = Counter()
    listed = with_unused and labels.kind is Kind.CATEGORIES
    for code in range(len(counts)) if listed else np.flatnonzero(counts).tolist():
        key = level_key(text := labels.texts[code])
        if isinstance(key, str):
            text = key
        elif usable.table.mark == ",":
            text = text.replace(",", ".")
        level = spellings.setdefault(key, text)
        if key and spelling(text) != spelling(level):  # 0 and -0 are one level
            raise InputError(f"{where}: {text!r} is the same number as {level!r}; {advice}")
        rows[level] += int(counts[code])
    if labels.kind is Kind.CATEGORIES:
        return list(rows)

    commonest: dict[str, str] = {}
    for level, count in rows.most_common():
        usual = commonest.setdefault(_look(level), level)
        if rows[usual] >= SLIP_RATIO * count:
            raise InputError(f"{where}: {level!r} looks like a slip for {usual!r}; {advice}")
    are_numbers = labels.kind is not Kind.TEXT and all(isinstance(key, Decimal) for key in spellings)
    return sorted(rows, key=level_key if are_numbers else str)


def _look(level: str) -> str:
    """Equal for levels that could be slips for each other. A minus sign, as in the grade A-, is no slip."""
    has_sign = level.startswith("-") or level.endswith("-")
    return level if has_sign else loosely(level.rstrip("."))
