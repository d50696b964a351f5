"""The commands that show a study's result."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedshot.errors import InputError
from fedshot_cli.connection import OperatorConnection
from fedshot_cli.options import Json, Report
from fedshot_cli.output import note, progress, refuse_overwrite, show_result

if TYPE_CHECKING:
    from fedshot.protocol.plan import Plan
    from fedshot.results.result import Result

NextPlan = Annotated[
    Path | None,
    Option("--next", metavar="PLAN", help="Also write the plan of the next round, centred on this result."),
]


def result(
    connection: OperatorConnection,
    state: Annotated[
        str | None, Option(metavar="PATH_OR_URL", help="Read the aggregator's state, with no server running.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="First wait for the study to close.")] = False,
    next_path: NextPlan = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Show the frozen result or, while the study is open, the result so far."""
    if state is not None:
        if wait:
            raise InputError("--wait needs a running aggregator, not --state")
        refuse_overwrite("state", state, report, next_path)
        from fedshot_server import read_plan, read_result

        with progress("Decoding"):
            found, plan = read_result(state), next_path and read_plan(state)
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
                found, plan = client.result(), next_path and client.plan()[0]
    show_result(found, as_json=as_json, report=report)
    if plan and next_path:
        _write_next_plan(plan, found, next_path)


def combine(
    plan_path: Annotated[Path, Argument(metavar="PLAN", help="The plan that the signals answer.")],
    paths: Annotated[
        list[Path],
        Argument(metavar="SIGNALS...", help="Signal files from `fedshot encode`, or folders of them."),
    ],
    next_path: NextPlan = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Turn signal files into a result, with no server."""
    import fedshot_server
    from fedshot.protocol.plan import Plan
    from fedshot_worker import Signal, read_signal_files

    for source in [plan_path, *paths]:
        refuse_overwrite("plan" if source is plan_path else "signal", source, report, next_path)
    plan = Plan.from_file(plan_path)
    signals: list[Signal] = []
    # This command's own files may lie in a folder of signals. Any other may be a damaged signal.
    own_files = {path.resolve() for path in (plan_path, next_path, report) if path}
    for signal in read_signal_files(paths):
        if isinstance(signal, Signal):
            signals.append(signal)
        elif Path(signal.source).resolve() not in own_files:
            raise InputError(f"{signal.source}: {signal.reason}")
    with progress("Decoding"):
        found = fedshot_server.combine(plan, signals)
    show_result(found, as_json=as_json, report=report)
    if next_path:
        _write_next_plan(plan, found, next_path)


def _write_next_plan(plan: "Plan", found: "Result", path: Path) -> None:
    from fedshot import next_plan

    later = next_plan(plan, found)
    path.write_bytes(later.data)
    note(
        f"Wrote {path}, the plan of round {later.round}. Send it to the workers, or serve it on a new state."
    )
