"""Reading and checking studies, from a file, from `--set` or from keyword arguments."""

import copy
import math
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from fedshot import limits
from fedshot.errors import InputError, unknown
from fedshot.models import find_family
from fedshot.study import Column, Study
from fedshot.study.template import study_text
from fedshot.table.cells import clean, spelling

FACT_KEY = re.compile(r'columns\."?(.+?)"?\.(\w+)')
NOT_IN_IDS = re.compile("[\0\ud800-\udfff]")  # NUL, and what UTF-8 cannot encode
TEXT_KEYS = ("formula", "family", "offset", "worker_column", "method", "constants")


def load_study(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Study:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(limits.MAX_PLAN_BYTES + 1)
        if len(text) > limits.MAX_PLAN_BYTES:
            raise InputError(f"a study has at most {limits.MAX_PLAN_BYTES:,} characters")
        return make_study(tomllib.loads(text), overrides or {})
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def write_study(study: Study, path: str | os.PathLike[str]) -> None:
    Path(path).write_text(study_text(study), encoding="utf-8")


def parse_settings(settings: Iterable[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs. A value is TOML, and text needs no quotation marks."""
    values: dict[str, Any] = {}
    for setting in settings or ():
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, and got {setting!r}")
        values[key] = _parse_value(key, text)
    return values


def _parse_value(key: str, text: str) -> Any:
    if key == "sites" and not re.search("[\"']", text):  # a shell turns ["a","b"] into [a,b]
        return [site.strip() for site in text.strip("[]").split(",") if site.strip()]
    try:
        value = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text
    return text if key in TEXT_KEYS and not isinstance(value, str) else value


def make_study(*layers: Mapping[str, Any]) -> Study:
    """A checked study. Later layers win, and a key such as "columns.age.range" sets one fact."""
    keys = merge_keys(*layers)
    check_keys(keys)
    columns = keys.get("columns", {})
    if not isinstance(columns, dict):
        raise InputError("columns must be a table, with one entry for each variable")
    keys["columns"] = {name: _make_column(name, facts) for name, facts in columns.items()}
    if "sites" in keys:
        keys["sites"] = _make_sites(keys["sites"])
        keys.setdefault("workers", len(keys["sites"]))
    study: Study = _convert(keys, Study)
    _check_study(study)
    return study


def merge_keys(*layers: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            _set(keys, key, copy.deepcopy(value))
    return keys


def check_keys(keys: Iterable[str]) -> None:
    _check_names("key", (key for key in keys if not FACT_KEY.fullmatch(key)), Study.__struct_fields__)


def _set(keys: dict[str, Any], key: str, value: Any) -> None:
    if value is None:
        return
    if hasattr(value, "tolist"):  # numpy's numbers and arrays
        value = value.tolist()
    if fact := FACT_KEY.fullmatch(key):
        key, value = "columns", {fact[1]: {fact[2]: value}}
    earlier = keys.get(key)
    if key == "columns" and isinstance(earlier, dict) and isinstance(value, dict):
        for name, facts in value.items():
            if name not in earlier:
                raise unknown("column", name, earlier)
            if isinstance(facts, dict) and isinstance(earlier[name], dict):
                stale = "counts" if "levels" in facts else None  # they counted the earlier levels
                facts = {fact: old for fact, old in earlier[name].items() if fact != stale} | facts
            earlier[name] = facts
    else:
        keys[key] = value


def _check_names(kind: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise unknown(kind, name, known)


def _convert(keys: Any, kind: type[Any]) -> Any:
    try:
        return msgspec.convert(keys, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace(" | null", "").partition(" - at `$.")
        problem = problem.replace("Object missing required field", "missing key").replace("`", "")
        raise InputError(
            f"{where.rstrip('`')}{': ' if where else ''}{problem[0].lower()}{problem[1:]}"
        ) from None


def _make_sites(listed: Any) -> list[str]:
    if not isinstance(listed, list | tuple) or not listed:
        raise InputError('sites must list at least one id, as in ["north", "south"]')
    for site in listed:
        if not isinstance(site, str | Integral) or isinstance(site, bool):
            raise InputError(f"sites: {site!r} is neither text nor a whole number; put it in quotation marks")
    sites = [str(site) for site in listed]
    for site, count in Counter(sites).items():
        if not (1 <= len(site.encode(errors="replace")) <= limits.MAX_ID_BYTES) or NOT_IN_IDS.search(site):
            raise InputError(
                f"sites: {site[:70]!r} is no worker id, which has 1 to {limits.MAX_ID_BYTES} bytes of UTF-8 "
                "and no NUL"
            )
        if count > 1:
            raise InputError(f"sites lists {site!r} {count} times")
    return sites


def _make_column(name: str, facts: Any) -> Column:
    try:
        if isinstance(facts, dict):
            for key in facts:
                if key in Study.__struct_fields__:
                    raise InputError(
                        f"move {key!r} above the first [columns] heading, since it is no column's"
                    )
            _check_names("key", facts, Column.__struct_fields__)
            if isinstance(facts.get("levels"), list | tuple):  # levels = [1, 2, 3] needs no quotation marks
                facts = facts | {"levels": [str(level) for level in facts["levels"]]}
        column: Column = _convert(facts, Column)
        _check_column(column)
    except InputError as error:
        raise InputError(f"column {name!r}: {error}") from None
    return column


def _check_column(column: Column) -> None:
    if column.range is None and column.levels is None:
        raise InputError("give a range, or levels")
    if column.range is not None:
        low, high = _check_interval("range", column.range)
        if column.centre is not None and not low <= column.centre <= high:
            raise InputError(f"the centre, {column.centre:g}, is outside the range")
        if column.spread is not None and not 0 <= column.spread <= high - low:
            raise InputError(f"the spread, {column.spread:g}, must be between 0 and the width of the range")
    if column.levels is not None:
        if not column.levels or len(set(map(spelling, column.levels))) < len(column.levels):
            raise InputError("levels must list each level once")
        if "" in map(clean, column.levels):
            raise InputError("a level cannot be empty: an empty cell is a missing value")
    if column.counts is not None:
        if len(column.counts) != len(column.levels or ()):
            raise InputError(f"there are {len(column.counts)} counts for {len(column.levels or ())} levels")
        if not 0 <= min(column.counts, default=0) <= sum(column.counts) < 2**62:
            raise InputError("counts must be numbers of rows")


def _check_interval(key: str, ends: tuple[float, float]) -> tuple[float, float]:
    if not all(abs(end) <= limits.MAX_VALUE for end in ends):
        raise InputError(f"{key} must be finite, and within ±{limits.MAX_VALUE:g}")
    if ends[0] > ends[1]:
        raise InputError(f"{key} must be [lowest, highest], and is [{ends[0]:g}, {ends[1]:g}]")
    return ends


def _check_study(study: Study) -> None:
    model = find_family(study.family)()
    if study.box is not None:
        if math.isclose(*_check_interval("box", study.box)):
            raise InputError("box must have some width")
        if study.radius is not None:
            raise InputError("give box or radius, and not both")
    if study.sites is not None and study.workers != len(study.sites):
        raise InputError(f"workers is {study.workers}, and sites lists {len(study.sites)}; make them agree")
    if study.max_rows is not None and study.max_rows < study.mean_rows:
        raise InputError(f"max_rows, {study.max_rows}, is below mean_rows, {study.mean_rows:g}")
    if study.threshold is not None and model.threshold is None:
        raise InputError(f"threshold has no effect on the {study.family} family; it is huber's")
    if study.delta and study.epsilon is None:
        raise InputError("delta has no effect without epsilon")
