"""What the text in a table's cell means."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np

# In a file without types, these stand for no value, unless they are ids or declared levels.
MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])
MISSING_NUMBER = frozenset(["na", "n/a", "none", "null", "."])  # in any letter case
YES_NO = {"yes": 1.0, "y": 1.0, "true": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "false": 0.0, "f": 0.0}

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
_FRACTION = re.compile(r"[+-]?\d*([.,])\d+([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DRESSED_NUMBER = re.compile(r"[-+−($€£¥ ]*[.,]?\d[\d.,'\s]*([eE][+-]?\d+)?[-)%$€£¥ ]*")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4,5}[-/.]\d\d?[-/.]\d\d?",  # 2024-01-31
    r"\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d{4}",  # 1/31/24, 31.01.2024
    r"(19|20)\d\d[-/](0\d|1[012])",  # 2024-01
    rf"\d\d?[-/ ]?{_MONTH}[-/ ]?\d{{2,4}}",  # 31-Jan-24
    rf"{_MONTH}[- ](\d\d?,? )?\d{{2,4}}",  # Jan 31, 2024
)
_DATE = re.compile(rf"({'|'.join(_DAYS)})([T ]\d\d?:\d\d.*)?", re.IGNORECASE)


def clean(text: str) -> str:
    """Without padding, and with one spelling for each accented letter."""
    return unicodedata.normalize("NFC", text.strip("\0").strip())


def loosely(name: str) -> str:
    """Equal for names that differ only in letter case, spacing or separators."""
    return re.sub(r"[\s_.-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def level_key(text: str) -> Decimal | str:
    """Equal for two spellings of one level, such as 2, 2.0 and 2,0, or TRUE and true."""
    pointed = text if _MAYBE_THOUSANDS.fullmatch(text) else text.replace(",", ".")
    if _PLAIN_NUMBER.fullmatch(pointed):
        return Decimal(pointed)
    return text.capitalize() if text.lower() in ("true", "false") else clean(text)


def spelling(text: str) -> str:
    """Stricter than `level_key`: 2 is still 2.0, but the versions 1.1 and 1.10 differ."""
    key = level_key(text)
    return key if isinstance(key, str) else re.sub(r"\.0*$", "", text.replace(",", "."))


def level_places(levels: Sequence[str], texts: Iterable[str]) -> list[int]:
    """Each text's place among the levels, or -1. The same spelling wins over the same number."""
    exact = {spelling(level): place for place, level in enumerate(levels)}
    loose: dict[Decimal | str, int] = {}
    for place, key in enumerate(map(level_key, levels)):
        loose[key] = -1 if key in loose else place
    for key, place in list(loose.items()):
        # A level such as 0.10000000149011612 was written out from single precision, and stands for 0.1.
        if isinstance(key, Decimal) and 0 < abs(key) < 2**23 and float(np.float32(key)) == float(key):
            loose.setdefault(Decimal(str(np.float32(key))), place)
    return [exact.get(spelling(text), loose.get(level_key(text), -1)) for text in texts]


def decimal_mark(texts: Iterable[str], usual: str) -> str:
    """The mark that these numbers prove. 1,234 and 1.234 prove nothing: either may be a thousand."""
    fractions = (_FRACTION.fullmatch(text) for text in texts if not _MAYBE_THOUSANDS.fullmatch(text))
    marks = {fraction[1] for fraction in fractions if fraction}
    return marks.pop() if len(marks) == 1 else usual


def is_missing_number(text: str) -> bool:
    return text in MISSING or text.lower() in MISSING_NUMBER


def to_number(text: str, mark: str) -> float | None:
    """NaN for a missing value, and None for text that is not a number."""
    if is_missing_number(text):
        return math.nan
    if "_" in text or (mark == "," and "." in text):
        return None
    try:
        return float(text.replace(mark, ".").replace("−", "-"))
    except ValueError:
        return None


def to_numbers(texts: Sequence[str], usual_mark: str) -> list[float | None]:
    """A column's distinct texts. Yes and no count only beside 0 and 1: among rainfalls, T is a trace."""
    mark = decimal_mark(texts, usual_mark)
    numbers = [to_number(text, mark) for text in texts]
    if any(number and number != 1 and not math.isnan(number) for number in numbers):
        return numbers
    return [YES_NO.get(text.lower(), number) for text, number in zip(texts, numbers, strict=True)]


def looks_numeric(text: str) -> bool:
    """Also true of $1,200 and (5), which should be refused as numbers and not taken for categories."""
    return _DRESSED_NUMBER.fullmatch(text) is not None


def fits_among_numbers(text: str) -> bool:
    return looks_numeric(text) or is_missing_number(text)


def looks_like_date(text: str) -> bool:
    return _DATE.fullmatch(text) is not None
