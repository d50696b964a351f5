"""Simulated workers, beside drawing their rows with numpy alone."""

import numpy as np

from fedshot.methods import METHOD_NAMES
from fedshot.results.decoding import decode_result
from fedshot.simulation import SyntheticFleet
from harness import FEDSHOT
from made_up import simulated
from measuring import at_most, call, command, row, tenfold

BLOCK = 1 << 21  # values


def drawing(problem, rows, d):
    def draw():
        rng, step = np.random.default_rng(0), BLOCK // d
        parameter = rng.random(d)
        for first in range(0, rows, step):
            eta = rng.standard_normal((min(step, rows - first), d)) @ parameter
            if problem == "ridge":
                eta += 0.1 * rng.standard_normal(len(eta))
            else:
                np.less(rng.random(len(eta)), 1 / (1 + np.exp(-eta)))

    return draw


def signalling(problem, workers):
    """Draw, encode, pack, unpack, tally and decode, with no pooled fit."""
    fleet = SyntheticFleet(problem, workers)
    return lambda: decode_result(simulated(fleet, method="mre-c"))


def simulate(problem, method, m, n, d):
    options = [f"--problem={problem}", f"--method={method}", "-m", m, "-n", n, "-d", d, "--processes=1"]
    return f"`simulate`: {method}, {problem}, {m:,} × {n:,} × {d}", command(*FEDSHOT, "simulate", *options)


def methods(folder):
    """The command, with its start-up and its pooled fit."""
    runs = [("logistic", method, 10**6, 1, 2) for method in METHOD_NAMES]
    runs += [
        ("ridge", "mre-c", 10**6, 1, 1),
        ("ridge", "waves", 10**5, 1, 100),
        ("logistic", "auto", 10, 10**6, 2),
    ]
    for problem, method, m, n, d in runs:
        yield row(*simulate(problem, method, m, n, d), "drawing", call(drawing, problem, m * n, d))


def one_worker(folder, workers=10**7):
    for problem in ("ridge", "logistic"):
        cost, drawn = call(signalling, problem, workers), call(drawing, problem, workers, 2)
        target = at_most(cost.seconds / workers * 1e6, 0.8, "µs")
        work = f"One of 10⁷ simulated workers: mre-c, {problem}, n = 1, d = 2"
        yield row(work, cost.each(workers), "drawing", drawn.each(workers), target, limit=9)
    (_, small), (work, large) = (simulate("ridge", "mre-c", m, 1, 2) for m in (workers, 10 * workers))
    yield tenfold(work, small, large, at_most(large.megabytes, 1000, "MB"))
