"""The `demo` command: a whole study on this machine, over gRPC."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedshot_cli.options import Json, Report, Seed, Settings
from fedshot_cli.output import note, progress, show_result

STUDY = {"formula": "air_time ~ distance", "method": "mre-c", "bits": 96}


def demo(
    seed: Seed = None,
    processes: Annotated[int, Option(metavar="P", help="How many processes the workers run in.")] = 4,
    settings: Settings = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Fit flight times with MRE-C: each flight is a worker, and sends one signal to a real aggregator."""
    from importlib.resources import as_file, files
    from tempfile import TemporaryDirectory

    from fedshot.simulation.on_tables import with_pooled
    from fedshot.study.draft import draft_study
    from fedshot.study.file import parse_settings
    from fedshot_server import Aggregator
    from fedshot_worker import Client, Fleet

    with as_file(files("fedshot") / "data" / "flights.csv") as flights, TemporaryDirectory() as scratch:
        keys: dict[str, Any] = {**STUDY, "seed": seed, **parse_settings(settings)}
        study = draft_study(flights, **keys)
        with Aggregator(study, Path(scratch, "state.db"), "127.0.0.1:0") as aggregator:
            fleet = Fleet(flights, aggregator.address, outbox=scratch)
            note(
                f"{len(fleet):,} workers in {processes} processes each send one signal of at most "
                f"{fleet.plan.bits} bits to an aggregator at {aggregator.address}"
            )
            with progress("Sending", len(fleet)) as advance:
                receipt = fleet.send(processes=processes, advance=advance)
            receipt.raise_if_refused()
            with Client(aggregator.address) as operator:
                operator.close_study(force=True)
                result = with_pooled(operator.result(), fleet.plan, fleet.job.rows)
    show_result(result, as_json=as_json, report=report, rows=fleet.note)
