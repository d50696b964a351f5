"""Costs, the rows that report them, and the tables on which they are measured. For Linux."""

import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

ENOUGH_SECONDS, MOST_RUNS = 0.5, 9
# A child's peak memory starts at its parent's, so commands are measured from a small process.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


class Cost(NamedTuple):
    seconds: float  # of CPU
    megabytes: float

    def __add__(self, other):
        return Cost(self.seconds + other.seconds, max(self.megabytes, other.megabytes))

    def each(self, count):
        return Cost(self.seconds / count, self.megabytes)


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{number(seconds * scale)} {unit}"


def judged(claim, holds):
    return claim if holds else f"**not** {claim}"


def at_most(value, limit, unit):
    return f"{number(value)} {unit}, {judged(f'≤ {number(limit)}', value <= limit)}"


def at_least(value, limit, unit):
    return f"{number(value)} {unit}, {judged(f'≥ {number(limit)}', value >= limit)}"


def row(work, cost, yardstick, theirs, *targets, limit=None):
    """`limit` is a target for the ratio."""
    ratio = cost.seconds / theirs.seconds
    targets = [judged(f"ratio ≤ {limit}", ratio <= limit), *targets] if limit else targets
    ours = [duration(cost.seconds), f"{cost.megabytes:,.0f}"]
    return [work, *ours, f"{yardstick}, {duration(theirs.seconds)}", f"{ratio:.2f}", "; ".join(targets)]


def remark(work, *texts):
    return [work, "", "", "", "", "; ".join(texts)]


def tenfold(work, small, large, *targets):
    memory = at_most(large.megabytes / max(small.megabytes, 1), 12, "× memory")
    return row(work, large, "a tenth", small, memory, *targets, limit=12)


def megabytes(pid, field="VmHWM"):
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def command(*arguments):
    """From start to exit, with its children. The memory is the largest process's."""
    return costs_from(sys.executable, "-c", MEASURE, *arguments)[0]


def costs_from(*arguments):
    """Those that a program prints, one a line."""
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return [Cost(*map(float, line.split())) for line in done.stdout.splitlines()]


def call(prepare, *arguments, runs=MOST_RUNS):
    """Of the function that `prepare(*arguments)` returns, in a fresh process. The memory is what it adds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["warm"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_quickest, prepare, arguments, runs).result()


def _quickest(prepare, arguments, runs):
    job, times = prepare(*arguments), []
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("self", "VmRSS")
    while sum(times) < ENOUGH_SECONDS and len(times) < runs:
        started = time.process_time()
        job()
        times.append(time.process_time() - started)
    return Cost(min(times), megabytes("self") - before)


@dataclass(frozen=True)
class Case:
    """m workers with n rows and d coefficients. Without n, rows are log-normal, from 1 to thousands."""

    family: str
    m: int
    n: int | None
    d: int
    method: str = "auto"

    def __str__(self):
        return (
            f"{self.method}, {self.family}, {self.m:,} × {f'{self.n:,}' if self.n else 'unequal'} × {self.d}"
        )

    @property
    def formula(self):
        return "y ~ " + (" + ".join(f"x{j}" for j in range(1, self.d)) or "1")

    @property
    def keys(self):
        return {"family": self.family, "method": self.method} | (
            {} if self.n == 1 else {"worker_column": "id"}
        )

    def table(self):
        rng = np.random.default_rng([self.m, self.d])
        counts = self.n or np.ceil(rng.lognormal(2, 2, self.m)).astype(int)
        ids = np.repeat(np.arange(self.m), counts)
        x = rng.standard_normal((self.d - 1, len(ids)))
        eta = 0.3 + rng.uniform(-1, 1, self.d - 1) @ x / self.d**0.5
        if self.family == "linear":
            y = rng.normal(eta)
        else:
            y = (
                rng.poisson(np.exp(eta))
                if self.family == "poisson"
                else rng.binomial(1, 1 / (1 + np.exp(-eta)))
            )
        return pd.DataFrame({"id": ids, "y": y} | {f"x{j}": column for j, column in enumerate(x, 1)})
