"""What a table most likely does not mean, though it can be read. Each note names the column and the value."""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedshot.arrays import Floats
from fedshot.table.cells import looks_like_date, looks_numeric

# Codes for a missing value, as surveys and instruments write them: -1, 9, -99, 999.9, 9998, -8888.
SENTINEL = re.compile(r"-1|-?9+(\.9+)?|-?9+[78]|-?7{2,}|-?8{2,}")
# Such a number is taken for a code if it lies this many standard deviations beyond all the others.
SENTINEL_GAP = 3
FEWEST_OTHERS = 5  # with fewer, a gap shows nothing


def sentinels(column: str, values: Floats) -> Iterator[str]:
    others, suspects = values, []
    for end in (np.min, np.max):
        while len(others) and SENTINEL.fullmatch(f"{end(others):.15g}"):
            suspects.append(end(others))
            others = others[others != suspects[-1]]
    if not suspects or len(others) < FEWEST_OTHERS:
        return
    low, high, gap = others.min(), others.max(), SENTINEL_GAP * others.std()
    for value in suspects:
        far = gap > 0 and not low - gap <= value <= high + gap
        if far or (value <= -9 and low >= 0):  # among incomes, -99 is near and still cannot be one
            yield (
                f"{column} is {value:.15g} in {_rows(np.count_nonzero(values == value))}, and otherwise "
                f"{low:g} to {high:g}: if {value:.15g} marks a missing value, leave those cells empty"
            )


def ids_alike(column: str, ids: Sequence[str]) -> Iterator[str]:
    joined = "".join(ids)
    if joined in (joined.lower(), joined.upper()):  # the usual case, and quick for millions of ids
        return
    first_spelling: dict[str, str] = {}
    for text in ids:
        other = first_spelling.setdefault(text.casefold(), text)
        if other != text:
            yield f"{other!r} and {text!r} in {column} differ only in letter case, and count as two workers"
            return


def dates(column: str, levels: Sequence[str]) -> Iterator[str]:
    if _mostly(looks_like_date, levels):
        yield (
            f"{column} holds dates, such as {levels[0]!r}, and each of the {len(levels):,} is a level: "
            "for a trend, use a column of days since a fixed date"
        )


def numbers_as_text(column: str, levels: Sequence[str]) -> Iterator[str]:
    if _mostly(looks_numeric, levels) and not _mostly(looks_like_date, levels):
        yield (
            f"{column} holds numbers as text, and each of the {len(levels):,} is a level: "
            "for one slope, give the column a numeric type"
        )


def word_as_value(column: str, word: str, rows: int) -> str:
    return f"{word!r} in {column} ({_rows(rows)}) is read as a name: if it means missing, empty those cells"


def word_as_missing(column: str, word: str) -> str:
    return f"{word!r} in {column} is read as missing: if it is a level, list it among the levels"


def _mostly(test: Callable[[str], bool], levels: Sequence[str]) -> bool:
    return 2 * sum(map(test, levels)) > len(levels)


def _rows(count: int | np.intp) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
