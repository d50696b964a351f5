"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[
    str, Argument(metavar="DATA", help="A table: CSV, TSV, either gzipped, Parquet, or - for standard input.")
]
StudyFile = Annotated[Path, Argument(metavar="STUDY", help="A study file, as `fedshot init` writes it.")]

Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Report = Annotated[Path | None, Option("--report", metavar="FILE", help="Also write an HTML report.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set a key of the study, such as epsilon=2. Repeatable."),
]

Seed = Annotated[int | None, Option("--seed", help="The seed of the public noise.")]
