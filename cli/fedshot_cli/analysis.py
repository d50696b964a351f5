"""The analyst's commands: `init` and `fit`."""

from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fedshot.errors import InputError
from fedshot_cli.options import (
    Data,
    Json,
    Report,
    Seed,
    Settings,
)
from fedshot_cli.output import note, print_json, print_table, progress, refuse_overwrite, show_result

if TYPE_CHECKING:
    from fedshot.simulation.on_tables import Trial

FORMULA = Option("--formula", help="The model, such as 'y ~ log(x) + C(group)'.")
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the study.")]
Budgets = Annotated[str | None, Option("--sweep-bits", metavar="B,B,...", help="Try each of these budgets.")]
FleetSizes = Annotated[
    str | None, Option("--sweep-workers", metavar="M,M,...", help="Try samples of this many workers.")
]
Repeats = Annotated[int, Option("--repeats", min=1, help="Seeds for each line of a sweep.")]
Rounds = Annotated[
    int, Option("--rounds", metavar="K", help="Send K times, each time centred on the last result.")
]
Csv = Annotated[
    Path | None, Option("--csv", metavar="FILE", help="Also write the coefficients, or the sweep.")
]


@dataclass(frozen=True)
class StudyOptions:
    family: Annotated[str | None, Option(help="linear (the default), logistic, poisson or huber.")] = None
    worker_column: Annotated[
        str | None, Option(help="The column of worker ids. Without one, each row is a worker.")
    ] = None
    method: Annotated[str | None, Option(help="auto, mre-c, average, one-bit, surrogate or waves.")] = None
    bits: Annotated[int | None, Option(help="The most bits that a worker may send.")] = None
    seed: Seed = None
    settings: Settings = None

    def keys(self) -> dict[str, Any]:
        """Those of the study that were given. `--set` wins."""
        from fedshot.study.file import check_keys, parse_settings

        named = {key: value for key, value in asdict(self).items() if value is not None}
        keys = parse_settings(named.pop("settings", None))
        check_keys(keys)
        if "formula" in keys:
            raise InputError("give the formula with --formula")
        return named | keys


def init(
    data: Data,
    formula: Annotated[str, FORMULA],
    options: StudyOptions,
    output: Output = Path("study.toml"),
    as_json: Json = False,
) -> None:
    """Draft a study file from a table."""
    import secrets

    from fedshot.api import plan_study
    from fedshot.study.draft import draft
    from fedshot.study.file import write_study

    keys = {"seed": secrets.randbits(32)} | options.keys()
    refuse_overwrite("table", data, output)
    with progress("Reading"):
        study, usable = draft(data, formula, keys)
        plan = plan_study(study)
    _set_aside(output)
    write_study(study, output)
    note(usable.note)
    if as_json:
        chosen = {"method": plan.method, "reason": plan.reason, "bits": plan.bits, "terms": plan.names}
        print_json({"study": str(output), "workers": study.workers, "dropped": usable.dropped, **chosen})
    else:
        note(f"Wrote {output}: {plan.d} coefficients, {study.workers:,} workers, {plan.bits:,} bits")
        note(f"Method {plan.method}: {plan.reason}" if plan.reason else "")


def fit(
    data: Data,
    options: StudyOptions,
    formula: Annotated[str | None, FORMULA] = None,
    study: Annotated[
        Path | None, Option(metavar="FILE", help="A study file to rehearse, in place of --formula.")
    ] = None,
    rounds: Rounds = 1,
    budgets: Budgets = None,
    fleet_sizes: FleetSizes = None,
    repeats: Repeats = 5,
    report: Report = None,
    csv: Csv = None,
    as_json: Json = False,
) -> None:
    """Rehearse a study on one table, beside the pooled fit."""
    import fedshot

    keys = options.keys()
    refuse_overwrite("table", data, report, csv)
    refuse_overwrite("study", study, report, csv)
    model = fedshot.load_study(study) if study else formula
    if model is None or (study and formula):
        raise InputError("give either --formula or --study")
    if budgets is None and fleet_sizes is None:
        fitted = fedshot.fit(model, data, rounds=rounds, progress=progress, **keys)
        with progress("Fitting the pooled rows"):
            result = fitted.compared
        show_result(result, as_json=as_json, report=report, rows=fitted.note)
        if csv:
            fitted.to_csv(csv)
    elif report:
        raise InputError("--report shows one fit, so it cannot go with a sweep; use --csv")
    elif rounds != 1:
        raise InputError("a sweep tries the first round alone, so it cannot go with --rounds")
    else:
        grid = {
            "budgets": _counts("--sweep-bits", budgets),
            "fleet_sizes": _counts("--sweep-workers", fleet_sizes),
        }
        _show_sweep(
            fedshot.sweep(model, data, repeats=repeats, progress=progress, **grid | keys), as_json, csv
        )


def _set_aside(path: Path) -> None:
    """An earlier study may hold the analyst's edits, and the seed without which its signals are useless."""
    if path.is_file() and not path.is_symlink() and path.stat().st_size:
        names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
        note(f"Kept the earlier study as {path.rename(next(name for name in names if not name.exists()))}")


def _counts(option: str, text: str | None) -> list[int]:
    try:
        return [] if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"{option} takes whole numbers with commas between, and got {text!r}") from None


def _show_sweep(trials: list["Trial"], as_json: bool, csv: Path | None) -> None:
    from msgspec.structs import astuple

    from fedshot.results.spreadsheet import write_csv

    def cells(trial: "Trial") -> list[str]:
        figures = [
            "-" if x is None else f"{x:.2f}" for x in (trial.median_z, trial.worst_z, trial.error_ratio)
        ]
        budget = [f"{trial.workers:,}", str(trial.bits or "-"), trial.method or "refused"]
        return [*budget, *figures, f"{trial.reliable}/{trial.runs}" if trial.runs else "-"]

    if as_json:
        print_json({"sweep": trials})
    else:
        header = ["workers", "bits", "method", "median z", "worst z", "error ratio", "reliable"]
        print_table(header, map(cells, trials))
        print("\nz: the distance from the pooled fit on the same workers, in its standard errors.")
        print("error ratio: standard errors, over those of the pooled fit on the whole table.")
        for refusal in dict.fromkeys(trial.refused for trial in trials):
            note(refusal or "")
    if csv:
        write_csv(csv, trials[0].__struct_fields__, map(astuple, trials))
