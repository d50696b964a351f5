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

Family = Annotated[str | None, Option("--family", help="linear (the default), logistic, poisson or huber.")]
WorkerColumn = Annotated[
    str | None,
    Option("--worker-column", help="The column of worker ids. Without one, each row is a worker."),
]
Method = Annotated[str | None, Option("--method", help="auto, mre-c, average, one-bit, surrogate or waves.")]
Bits = Annotated[int | None, Option("--bits", help="The most bits that a worker may send.")]
Seed = Annotated[int | None, Option("--seed", help="The seed of the public noise.")]
