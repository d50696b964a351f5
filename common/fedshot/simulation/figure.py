"""Error against m, n or B on log axes, with the pooled fit and the slope of the paper's lower bound."""

from collections.abc import Callable, Hashable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedshot.errors import FedshotError, InputError
from fedshot.simulation.experiment import Experiment, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

AXES = {"m": "workers, m", "bits": "bits per worker, B", "n": "rows per worker, n"}
FORMATS = (".png", ".svg", ".pdf")


def check_figure(experiments: Sequence[Experiment], path: Path) -> None:
    if find_spec("matplotlib") is None:
        raise FedshotError("a plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"the name of a plot must end in {', '.join(FORMATS)}")
    if not any(len({getattr(experiment, axis) for experiment in experiments}) > 1 for axis in AXES):
        raise InputError("a plot needs several values of -m, -n or --bits")


def draw_figure(runs: Sequence[Summary], path: Path) -> None:
    """A panel for each problem and d."""
    from matplotlib.figure import Figure

    panels = _split(runs, lambda run: (run.problem, run.d))
    figure = Figure(figsize=(5.5 * len(panels), 4.4), layout="constrained")
    for place, panel in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(1, len(panels), place), panel)
    figure.savefig(path, dpi=110)


def lower_bound(run: Summary) -> float:
    """The paper's Theorem 1, without its constants and logarithms."""
    return float(max((run.m * run.bits) ** (-1 / run.d), run.m**-0.5) / run.n**0.5)


def _draw_panel(axes: "Axes", runs: list[Summary]) -> None:
    # A default budget grows with m and n, so B counts as swept only if it varies while they stay put.
    budgets = max(map(len, _split(runs, lambda run: (run.method, run.m, run.n))))
    varied = {"m": len({run.m for run in runs}), "bits": budgets, "n": len({run.n for run in runs})}
    axis, *others = [name for name, values in varied.items() if values > 1] or ["m"]

    def label(name: str, run: Summary, keys: list[str]) -> str:
        return ", ".join([name, *(f"{key} = {getattr(run, key):,}" for key in keys)])

    def lines(name: Callable[[Summary], str]) -> list[list[Summary]]:
        return _split(sorted(runs, key=lambda run: getattr(run, axis)), name)

    def along(line: list[Summary]) -> list[int]:
        return [getattr(run, axis) for run in line]

    methods = lines(lambda run: label(run.method, run, others))
    for line in methods:
        errors, bars = [run.mean_error for run in line], [run.mean_error_se or 0 for run in line]
        axes.errorbar(along(line), errors, bars, marker="o", label=label(line[0].method, line[0], others))
    sizes = [key for key in others if key != "bits"]
    for line in lines(lambda run: label("pooled fit", run, sizes)):
        errors = [run.pooled_error for run in line]
        axes.plot(along(line), errors, "k--", label=label("pooled fit", line[0], sizes))
    bound = np.array([lower_bound(run) for run in methods[0]])
    bound *= 0.6 * min(run.pooled_error for run in runs) / bound.min()
    axes.plot(along(methods[0]), bound, ":", color="grey", label="slope of the lower bound")
    title = f"{runs[0].problem}, d = {runs[0].d}, mean of {runs[0].instances} instances"
    axes.set(xscale="log", yscale="log", xlabel=AXES[axis], ylabel="distance to the minimiser", title=title)
    axes.grid(alpha=0.25)
    axes.legend(fontsize="small", loc="lower left")


def _split(runs: Sequence[Summary], key: Callable[[Summary], Hashable]) -> list[list[Summary]]:
    return [[run for run in runs if key(run) == value] for value in dict.fromkeys(map(key, runs))]
