"""The analyst's commands: `init` and `fit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedshot_cli.options import (
    Bits,
    Data,
    Family,
    Formula,
    Json,
    Method,
    Report,
    Seed,
    Settings,
    WorkerColumn,
)
from fedshot_cli.output import note, print_json, progress, show_result


def init(
    data: Data,
    formula: Formula,
    family: Family = None,
    worker_column: WorkerColumn = None,
    method: Method = None,
    bits: Bits = None,
    seed: Seed = None,
    settings: Settings = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to write the study.")
    ] = Path("study.toml"),
    as_json: Json = False,
) -> None:
    """Draft a study file from a table."""
    import secrets

    from fedshot.draft import draft_study
    from fedshot.formula import parse_model
    from fedshot.planning import first_plan
    from fedshot.study_file import parse_settings, write_study

    seed = secrets.randbits(32) if seed is None else seed
    keys = {"family": family, "worker_column": worker_column, "method": method, "bits": bits, "seed": seed}
    study = draft_study(data, formula, **keys | parse_settings(settings))
    plan = first_plan(study, parse_model(study))
    write_study(study, output)
    if as_json:
        print_json({"study": str(output), "method": plan.method, "bits": plan.bits})
    else:
        note(f"Wrote {output}")


def fit(
    data: Data,
    formula: Formula,
    family: Family = None,
    worker_column: WorkerColumn = None,
    method: Method = None,
    bits: Bits = None,
    seed: Seed = None,
    settings: Settings = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Rehearse a study on one table, beside the pooled fit."""
    from fedshot import api
    from fedshot.study_file import parse_settings

    keys = {"family": family, "worker_column": worker_column, "method": method, "bits": bits, "seed": seed}
    with progress("Rehearsing", None):
        result = api.fit(formula, data, **keys | parse_settings(settings))
    show_result(result, as_json=as_json, report=report)
