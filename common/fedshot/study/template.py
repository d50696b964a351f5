"""A study as commented TOML, for an analyst to read and edit."""

from typing import Any

import msgspec

from fedshot.study import Study

# The keys that are always shown: (key, an example for when it is not set, what it means).
SECTIONS: dict[str, list[tuple[str, Any, str]]] = {
    "The model": [
        ("formula", None, ""),
        ("family", None, "linear, logistic, poisson or huber"),
        ("offset", "log(exposure)", "a term whose coefficient is 1"),
        ("ridge", 0.01, "a penalty on every coefficient but the intercept"),
        ("threshold", None, "Huber's, in the response's units; drafted as 1.345 times the response's spread"),
    ],
    "The workers that are expected": [
        ("workers", None, ""),
        ("sites", ["north", "south"], "their ids, in place of `workers`; any other id is then refused"),
        ("worker_column", None, "`fedshot fleet` groups rows by this column"),
        ("mean_rows", None, "of one worker"),
        ("max_rows", None, "of one worker"),
    ],
    "The method": [
        ("method", None, "auto, mre-c, average, one-bit, surrogate or waves"),
        ("bits", 96, "the most that one worker may send; without it, the method chooses"),
        ("downlink", False, "if workers cannot fetch a plan when they send"),
        ("seed", None, "of the public noise"),
    ],
    "Trust": [
        ("epsilon", 4.0, "local differential privacy: each worker adds noise before it sends"),
    ],
    "The end. Without these, the study is open until `fedshot close`": [
        ("close_after", 1000, "signals"),
        ("deadline", None, ""),
    ],
}
ALWAYS_SET = ("family", "method", "seed")
TRUSTED = "the aggregator is trusted, and a signal may reveal its worker's rows to it"
COLUMNS = """\
# The columns. A worker cannot answer with a value outside a range or a list of levels, so widen those if
# other tables may go beyond this one. Centre, spread and counts need only be rough."""


def study_text(study: Study) -> str:
    import tomlkit

    def line(key: str, value: Any, comment: str = "") -> str:
        return tomlkit.dumps({key: value}).rstrip() + (f"  # {comment}" if comment else "")

    keys = msgspec.to_builtins(study, builtin_types=[type(study.deadline)] if study.deadline else [])
    keys |= {key: getattr(study, key) for key in ALWAYS_SET}
    if study.sites:
        keys.pop("workers", None)  # it follows from the list, which can then be edited alone
    columns = keys.pop("columns", {})
    lines = ["# A fedshot study. Everything in this file is public: every worker receives it."]
    for title, entries in SECTIONS.items():
        lines += ["", f"# {title}: {TRUSTED}" if title == "Trust" and study.epsilon is None else f"# {title}"]
        for key, example, comment in entries:
            if key in keys:
                lines.append(line(key, keys.pop(key), comment))
            elif example is not None:
                lines.append(f"# {line(key, example, comment)}")
    if keys:
        lines += ["", "# Other settings", *(line(key, value) for key, value in keys.items())]
    return "\n".join([*lines, "", COLUMNS, tomlkit.dumps({"columns": columns})])
