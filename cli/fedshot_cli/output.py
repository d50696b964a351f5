"""What commands print. Results go to standard output; notes and progress go to standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedshot.errors import InputError
from fedshot.results.text import aligned, printable

if TYPE_CHECKING:
    from fedshot.results.result import Result


def refuse_overwrite(kind: str, source: str | Path | None, *outputs: Path | None) -> None:
    """Refuses to write over an input."""
    for output in filter(None, outputs):
        if source is not None and output.is_file() and Path(source).is_file() and output.samefile(source):
            raise InputError(f"{output} is the {kind} itself; write to another file")


def note(text: str) -> None:
    if text:
        print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    import msgspec

    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
    sys.stdout.flush()


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(aligned(header, rows))


def show_result(
    result: "Result",
    *,
    as_json: bool = False,
    report: Path | None = None,
    extra: Mapping[str, Any] | None = None,
    rows: str = "",
) -> None:
    """Print a result and write its report. `extra` has more JSON keys, and `rows` a note on the table."""
    import msgspec

    from fedshot.results.summary import distance, message_bytes, summarise

    if as_json:
        derived = {"message_bytes": message_bytes(result.max_payload_bits), "z": distance(result)}
        print_json({**msgspec.to_builtins(result), **derived, **(extra or {})})
        note(rows)
    else:
        print(summarise(result, rows), flush=True)
    if report:
        from fedshot.results.report import write_report

        write_report(result, report, rows)
        note(f"Wrote {report}")


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar. Nothing is drawn unless standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda steps: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    counter = [] if total is None else [MofNCompleteColumn()]
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), *counter, TimeElapsedColumn()]
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda steps: bar.advance(task, steps)
