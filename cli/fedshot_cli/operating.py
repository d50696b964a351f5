"""The operator's commands: `status`, `withdraw`, `close` and `health`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fedshot.errors import FedshotError
from fedshot.results.text import printable
from fedshot_cli.connection import Connection, OperatorConnection
from fedshot_cli.options import Json
from fedshot_cli.output import note, print_json, progress

if TYPE_CHECKING:
    from fedshot_worker import Status


def status(
    connection: OperatorConnection,
    watch: Annotated[bool, Option("--watch", help="Follow the study until it closes.")] = False,
    as_json: Json = False,
) -> None:
    """Show how many workers are counted, and whether the study is open, held or closed."""
    from fedshot_worker import Client

    with Client(connection.endpoint()) as client:
        for current in client.watch() if watch else [client.status()]:
            if not as_json:
                print(_describe(current), flush=True)
            elif watch:
                note(_describe(current))
    if as_json:
        print_json(current)
    elif current.held:
        note(
            "The study takes no signals, but keeps those that it has. To open it again, serve it with a "
            "later deadline or a larger close_after. `fedshot close` ends it for good."
        )


def withdraw(
    worker: Annotated[str, Argument(metavar="ID", help="The worker's id.")],
    connection: OperatorConnection,
    allow_same: Annotated[
        bool, Option("--allow-same", help="Let a signal that was withdrawn count again, if it is sent again.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Take a worker's signal out of the study and erase it, so that the worker can send another."""
    from fedshot_worker import Client

    with Client(connection.endpoint()) as client:
        _show(client.withdraw(worker, allow_same=allow_same), as_json)
    if not allow_same:
        note("The same signal is refused from now on. To accept it again, repeat this with --allow-same.")


def close(
    connection: OperatorConnection,
    force: Annotated[bool, Option("--force", help="Close even if the result is not reliable.")] = False,
    as_json: Json = False,
) -> None:
    """End the study: freeze its result and erase its signals. This cannot be undone."""
    from fedshot_worker import Client

    with Client(connection.endpoint()) as client, progress("Closing"):
        final = client.close_study(force=force)
    _show(final, as_json)


def health(
    connection: Connection,
    as_json: Json = False,
) -> None:
    """Exit with 0 if the aggregator is serving and can use its state. Needs no token."""
    from fedshot_worker import Client

    with Client(connection.endpoint()) as client:
        if not client.is_healthy():
            raise FedshotError(f"the aggregator at {connection.server} is not serving; its log says why")
    if as_json:
        print_json({"serving": True})
    else:
        print("serving")


def _show(status: "Status", as_json: bool) -> None:
    if as_json:
        print_json(status)
    else:
        print(_describe(status))


def _describe(status: "Status") -> str:
    expected = f" of {status.expected_workers:,}" if status.expected_workers else ""
    waves = f" under {len(status.waves)} plans" if len(status.waves) > 1 else ""
    stage = "held" if status.held else "closed" if status.closed else "open"
    missing = f"; missing: {', '.join(status.missing)}" if status.missing else ""
    return printable(
        f"{stage}: {status.workers:,}{expected} workers counted{waves} ({status.method}, {status.bits} bits)"
        f"{missing}"
    )
