"""The `simulate` command."""

from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fedshot.errors import InputError
from fedshot_cli import options
from fedshot_cli.output import print_json, print_table, progress

if TYPE_CHECKING:
    from fedshot.simulation import Summary

Several = list[str] | None


def simulate(
    problem: Annotated[
        Several, Option("--problem", help="ridge (the default), logistic, kinked, poisson or huber.")
    ] = None,
    method: Annotated[
        Several, Option("--method", help="mre-c (the default), average, one-bit, surrogate, waves or auto.")
    ] = None,
    m: Annotated[Several, Option("-m", metavar="M", help="Workers. Default: 10000.")] = None,
    n: Annotated[Several, Option("-n", metavar="N", help="Rows of each worker. Default: 1.")] = None,
    d: Annotated[Several, Option("-d", metavar="D", help="Coefficients. Default: 2.")] = None,
    bits: Annotated[Several, Option("--bits", metavar="B", help="The budget. Default: the method's.")] = None,
    instances: Annotated[int, Option("--instances", help="Draws of θ* and the rows to average over.")] = 1,
    seed: Annotated[int, Option("--seed", help="The seed of all draws.")] = 0,
    unknown_m: Annotated[bool, Option("--unknown-m", help="Leave `workers` out of the study.")] = False,
    settings: options.Settings = None,
    as_json: options.Json = False,
    csv: Annotated[Path | None, Option("--csv", metavar="FILE", help="Also write the table.")] = None,
    plot: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Plot the error: .png, .svg or .pdf.")
    ] = None,
    processes: Annotated[int | None, Option("--processes", min=1, help="Default: one for each core.")] = None,
    chunk: Annotated[int | None, Option("--chunk", min=1, help="Workers in one task.")] = None,
    scheduler: Annotated[
        str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
) -> None:
    """Measure methods on synthetic problems, beside the pooled fit.

    --problem, --method, -m, -n, -d and --bits take several values, as in -m 1e4,1e5,1e6.
    Every combination runs.
    """
    import logging

    from msgspec.structs import astuple

    from fedshot import simulation
    from fedshot.results.spreadsheet import write_csv
    from fedshot.simulation.figure import check_figure, draw_figure
    from fedshot.study.file import parse_settings

    keys = parse_settings(settings) | ({"workers": None} if unknown_m else {})
    grid = product(
        _words(problem) or ["ridge"],
        _counts("-d", d) or [2],
        _words(method) or ["mre-c"],
        _counts("-n", n) or [1],
        _counts("-m", m) or [10_000],
        _counts("--bits", bits) or (None,),
    )
    experiments = [
        simulation.Experiment(name, how, workers, rows, size, budget, instances, seed, keys)
        for name, size, how, rows, workers, budget in grid
    ]
    for path in filter(None, (csv, plot)):  # a long run must not end in a file that cannot be written
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {path}: give a file in a folder that exists")
    if plot:
        check_figure(experiments, plot)

    logging.disable(logging.ERROR)  # Dask would log tracebacks above the one line that names its failure
    total = sum(experiment.m * instances for experiment in experiments)
    with simulation.open_pool(processes, scheduler) as pool, progress("Workers", total) as advance:
        summaries = simulation.simulate(experiments, pool, chunk, advance)
    if as_json:
        print_json(summaries[0] if len(summaries) == 1 else {"runs": summaries})
    else:
        header = ["problem", "method", "m", "n", "d", "bits", "error", "pooled", "coverage", "reliable"]
        print_table(header, map(_row, summaries))
    if csv:
        write_csv(csv, simulation.Summary.__struct_fields__, map(astuple, summaries))
    if plot:
        draw_figure(summaries, plot)


def _words(given: Several) -> list[str]:
    return list(dict.fromkeys(word.strip() for text in given or () for word in text.split(",")))


def _counts(option: str, given: Several) -> list[int]:
    def count(word: str) -> int:
        try:
            if (value := float(word)).is_integer() and value >= 1:
                return int(value)
        except ValueError:
            pass
        raise InputError(f"{option} takes whole numbers from 1 up, not {word!r}")

    return [count(word) for word in _words(given)]


def _row(run: "Summary") -> list[str]:
    sizes = [f"{size:,}" for size in (run.m, run.n, run.d, run.bits)]
    errors = [f"{error:.3g}" for error in (run.mean_error, run.pooled_error)]
    shares = ["" if share is None else f"{share:.0%}" for share in (run.coverage, run.reliable)]
    return [run.problem, run.method, *sizes, *errors, *shares]
