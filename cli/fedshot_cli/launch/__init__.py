"""The `launch` command: a whole study on a Docker engine, with one container for each worker."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedshot.errors import FedshotError
from fedshot_cli.options import Json, Report, Settings, StudyFile
from fedshot_cli.output import show_result


def launch(
    study: StudyFile,
    data: Annotated[
        Path,
        Argument(metavar="DATA", help="A folder with a table for each worker, or one table of them all."),
    ],
    parallel: Annotated[int, Option(metavar="K", min=1, help="The most workers that run at once.")] = 8,
    image: Annotated[str, Option(metavar="NAME", help="As deploy/Dockerfile builds it.")] = "fedshot:local",
    settings: Settings = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Run a study on Docker, with one container for each worker. Each is given only its own rows."""
    if find_spec("docker") is None:
        raise FedshotError("launch needs the docker SDK: pip install docker")

    from fedshot.study.file import parse_settings
    from fedshot_cli.launch.sandbox import open_sandbox
    from fedshot_cli.launch.study import run_study
    from fedshot_cli.launch.tables import split_table, tables_in_folder
    from fedshot_server import load_plan

    plan = load_plan(study, parse_settings(settings))
    tables = tables_in_folder(data) if data.is_dir() else split_table(data, plan)
    with open_sandbox(image) as box:
        show_result(run_study(box, plan, tables, parallel), as_json=as_json, report=report)
