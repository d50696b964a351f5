"""The errors, slopes and coverage in docs/mre-c.md. Exits with 1 if a figure misses its target.

python benchmarks/accuracy.py [targets] [slopes] [budget] [others] [coverage]
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from fedshot.simulation import Experiment, Summary, open_pool, simulate
from fedshot.system.pool import Pool

SEED = 90210
TARGETS = {"ridge": (0.023, 0.0065, 0.0021), "logistic": (0.057, 0.018, 0.0063)}
SLOPE_MARGIN = 0.1

Lines = Iterator[tuple[str, bool]]


def run(pool: Pool, problem: str, m: int, instances: int, method: str = "mre-c", **more: object) -> Summary:
    return simulate([Experiment(problem, method, m, instances=instances, seed=SEED, **more)], pool)[0]


def slope(label: str, sizes: Sequence[int], runs: Sequence[Summary], rate: float) -> tuple[str, bool]:
    errors = [one.mean_error for one in runs]
    fitted = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
    shown = " ".join(f"{error:.2g}" for error in errors)
    return f"{label}: {shown}; slope {fitted:.2f}, the paper's {rate:.2f}", fitted <= rate + SLOPE_MARGIN


def targets(pool: Pool) -> Lines:
    for problem, limits in TARGETS.items():
        for m, limit in zip((10**4, 10**5, 10**6), limits, strict=True):
            one = run(pool, problem, m, 100 if m < 10**6 else 60, bits=int(np.ceil(2 * np.log2(m))))
            figures = f"{one.mean_error:.2g} (target {limit}, pooled {one.pooled_error:.2g})"
            yield f"{problem}, m = {m}, B = {one.bits}: {figures}", one.mean_error <= limit


def slopes(pool: Pool) -> Lines:
    fleets = {1: (10**4, 10**5, 10**6), 10: (10**3, 10**4, 10**5), 1000: (100, 1000, 10**4)}
    for problem, d in product(("ridge", "logistic", "kinked"), (1, 2, 3)):
        runs = {}
        for n, sizes in fleets.items():
            for m in sizes:
                runs[n, m] = run(
                    pool, problem, m, 60 if m * n < 10**6 else 24 if m * n < 10**7 else 8, n=n, d=d
                )
            yield slope(
                f"{problem}, d = {d}, n = {n}, in m", sizes, [runs[n, m] for m in sizes], -1 / max(d, 2)
            )
        yield slope(
            f"{problem}, d = {d}, m = 10000, in n", list(fleets), [runs[n, 10**4] for n in fleets], -0.5
        )


def budget(pool: Pool) -> Lines:
    for problem, d in product(("ridge", "logistic", "kinked"), (1, 2, 3)):
        budgets = [d + 3, 8 * d, 32 * d, 128 * d]
        errors = [run(pool, problem, 10**4, 60, d=d, bits=bits).mean_error for bits in budgets]
        shown = ", ".join(f"{error:.2g} at {bits}" for error, bits in zip(errors, budgets, strict=True))
        yield (
            f"{problem}, d = {d}: {shown} bits",
            errors[-1] < errors[0] and max(np.diff(np.log(errors))) < 0.2,
        )


def others(pool: Pool) -> Lines:
    ours, average = (run(pool, "ridge", 10**6, 6, method, n=10).mean_error for method in ("mre-c", "average"))
    yield f"ridge, n = 10, m = 1000000: mre-c {ours:.2g}, average {average:.2g}", ours < average / 4
    for problem in TARGETS:
        sizes = (30, 300, 3000)
        yield slope(
            f"one-bit, {problem}, in m = n",
            sizes,
            [run(pool, problem, m, 16, "one-bit", n=m) for m in sizes],
            -0.5,
        )
    for problem, m in product((*TARGETS, "kinked"), (10**4, 10**5, 10**6)):
        known = run(pool, problem, m, 60 if m < 10**6 else 16)
        unknown = run(pool, problem, m, known.instances, bits=known.bits, settings={"workers": None})
        ratio = unknown.mean_error / known.mean_error
        yield f"{problem}, m = {m}: without m, {ratio:.2f} times the error", ratio <= 2


def coverage(pool: Pool) -> Lines:
    for problem, (m, n) in product((*TARGETS, "poisson", "huber", "kinked"), ((10**4, 1), (300, 200))):
        one = run(pool, problem, m, 1000, n=n)
        figures = f"{one.coverage:.1%} covered, {one.reliable:.1%} reliable"
        yield f"{problem}, m = {m}, n = {n}: {figures}", 0.93 <= (one.coverage or 0) <= 0.97


def main() -> int:
    parts = {part.__name__: part for part in (targets, slopes, budget, others, coverage)}
    misses = 0
    with open_pool() as pool:
        for name in sys.argv[1:] or parts:
            for line, met in parts[name](pool):
                print("ok  " if met else "MISS", line, flush=True)
                misses += not met
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
