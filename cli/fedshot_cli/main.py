"""The `fedshot` command. Commands import the library inside their functions, to keep start-up short."""

import io
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from fedshot.errors import FedshotError, InputError
from fedshot_cli import analysis, demo, launch, operating, results, sending, serving, simulate
from fedshot_cli.groups import with_groups
from fedshot_cli.output import note

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: list[Callable[..., None]] = [
    *(demo.demo, analysis.init, analysis.fit, simulate.simulate),
    *(serving.serve, serving.plan, serving.credentials),
    *(sending.send, sending.fleet, sending.encode, sending.relay),
    *(operating.status, results.result, operating.withdraw, operating.close, operating.health),
    results.combine,
    launch.launch,
]
for command in COMMANDS:
    app.command()(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fedshot {version('fedshot')}")
        raise typer.Exit


@app.callback()
def fedshot(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fit a model over data that stays on many machines, with one message of at most B bits from each."""


def _fail(message: str, status: int) -> NoReturn:
    note(f"fedshot: {' '.join(message.splitlines())}")
    sys.exit(status)


def main() -> None:
    # A name that the terminal cannot show must not lose a result.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedshot")
    except FedshotError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except MemoryError:
        _fail("out of memory", 1)
    except SystemExit as ending:
        if ending.code == 130:  # what typer makes of Ctrl-C
            note("fedshot: interrupted")
        raise
