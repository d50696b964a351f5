"""The operator's commands: `status`, `result`, `close` and `health`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedshot.errors import FedshotError, InputError
from fedshot.results.text import printable
from fedshot.system.address import DEFAULT_ADDRESS
from fedshot_cli.connection import OPERATOR_SECONDS, Ca, Server, ServerName, Timeout, TokenFile, endpoint
from fedshot_cli.options import Json, Report
from fedshot_cli.output import note, print_json, progress, show_result, spare

if TYPE_CHECKING:
    from fedshot_worker import Status


def status(
    server: Server = DEFAULT_ADDRESS,
    watch: Annotated[bool, Option("--watch", help="Follow the study until it closes.")] = False,
    ca: Ca = None,
    token_file: TokenFile = None,
    server_name: ServerName = None,
    timeout: Timeout = OPERATOR_SECONDS,
    as_json: Json = False,
) -> None:
    """Show how many workers are counted, and whether the study is closed."""
    from fedshot_worker import Client

    with Client(endpoint(server, ca, token_file, server_name, timeout)) as client:
        for current in client.watch() if watch else [client.status()]:
            if not as_json:
                print(_describe(current), flush=True)
            elif watch:
                note(_describe(current))
    if as_json:
        print_json(current)


def result(
    server: Server = DEFAULT_ADDRESS,
    state: Annotated[
        str | None, Option(metavar="PATH_OR_URL", help="Read the aggregator's state, with no server running.")
    ] = None,
    wait: Annotated[bool, Option("--wait", help="First wait for the study to close.")] = False,
    report: Report = None,
    ca: Ca = None,
    token_file: TokenFile = None,
    server_name: ServerName = None,
    timeout: Timeout = OPERATOR_SECONDS,
    as_json: Json = False,
) -> None:
    """Show the frozen result or, while the study is open, the result so far."""
    if state is not None:
        if wait:
            raise InputError("--wait needs a running aggregator, not --state")
        spare("state", state, report)
        from fedshot_server import read_result

        with progress("Decoding"):
            found = read_result(state)
    else:
        from fedshot_worker import Client

        with Client(endpoint(server, ca, token_file, server_name, timeout)) as client:
            if wait:
                with progress("Counting workers", client.status().expected_workers) as advance:
                    shown = 0
                    for current in client.watch():
                        advance(current.workers - shown)
                        shown = current.workers
            with progress("Decoding"):
                found = client.result()
    show_result(found, as_json=as_json, report=report)


def close(
    server: Server = DEFAULT_ADDRESS,
    ca: Ca = None,
    token_file: TokenFile = None,
    server_name: ServerName = None,
    timeout: Timeout = OPERATOR_SECONDS,
    as_json: Json = False,
) -> None:
    """End the study: freeze its result and erase its signals. This cannot be undone."""
    from fedshot_worker import Client

    with Client(endpoint(server, ca, token_file, server_name, timeout)) as client, progress("Closing"):
        final = client.close_study()
    if as_json:
        print_json(final)
    else:
        print(_describe(final))


def health(
    server: Server = DEFAULT_ADDRESS,
    ca: Ca = None,
    server_name: ServerName = None,
    timeout: Timeout = 1.0,
    as_json: Json = False,
) -> None:
    """Exit with 0 if the aggregator is serving and can use its state. Needs no token."""
    from fedshot_worker import Client

    with Client(endpoint(server, ca, None, server_name, timeout)) as client:
        if not client.is_healthy():
            raise FedshotError(f"the aggregator at {server} is not serving; its log says why")
    if as_json:
        print_json({"serving": True})
    else:
        print("serving")


def _describe(status: "Status") -> str:
    expected = f" of {status.expected_workers:,}" if status.expected_workers else ""
    waves = f" under {len(status.waves)} plans" if len(status.waves) > 1 else ""
    stage = "closed" if status.closed else "open"
    return printable(
        f"{stage}: {status.workers:,}{expected} workers counted{waves} ({status.method}, {status.bits} bits)"
    )
