"""A result as one HTML page, which loads nothing and runs no script."""

from os import PathLike
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedshot.results import summary
from fedshot.results.report import charts
from fedshot.results.result import Result

_TEMPLATES = Environment(
    loader=PackageLoader("fedshot.results.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_report(result: Result, path: str | PathLike[str], note: str = "") -> None:
    Path(path).write_text(_render("page.html", result, note), encoding="utf-8")


def notebook_view(result: Result, note: str = "") -> str:
    """The verdict and the coefficients, as a fragment whose styles touch nothing around it."""
    return _render("result.html", result, note)


def _render(template: str, result: Result, note: str) -> str:
    return _TEMPLATES.get_template(template).render(
        result=result,
        verdict=summary.verdict(result),
        facts=summary.facts(result, note) | summary.method_facts(result),
        table=summary.coefficients(result),
        charts=charts,
        number=summary.number,
    )
