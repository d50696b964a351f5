"""The commands that show a study's result."""

from typing import Annotated

from typer import Option

from fedshot.errors import InputError
from fedshot_cli.connection import OperatorConnection
from fedshot_cli.options import Json, Report
from fedshot_cli.output import progress, refuse_overwrite, show_result


def result(
    connection: OperatorConnection,
    state: Annotated[
        str | None, Option(metavar="PATH_OR_URL", help="Read the aggregator's state, with no server running.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="First wait for the study to close.")] = False,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Show the frozen result or, while the study is open, the result so far."""
    if state is not None:
        if wait:
            raise InputError("--wait needs a running aggregator, not --state")
        refuse_overwrite("state", state, report)
        from fedshot_server import read_result

        with progress("Decoding"):
            found = read_result(state)
    else:
        from fedshot_worker import Client

        with Client(connection.endpoint()) as client:
            if wait:
                with progress("Counting workers", client.status().expected_workers) as advance:
                    shown = 0
                    for current in client.watch():
                        advance(current.workers - shown)
                        shown = current.workers
            with progress("Decoding"):
                found = client.result()
    show_result(found, as_json=as_json, report=report)
