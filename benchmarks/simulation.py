"""The CPU cost of a simulated worker (mre-c, d = 2, n = 1), against drawing its row with numpy alone.

python benchmarks/simulation.py [WORKERS]
"""

import resource
import sys
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from fedshot.decoding import decode_result
from fedshot.simulation import Experiment, SyntheticFleet, simulate
from fedshot.simulation.passes import send_signals

BLOCK = 1 << 20
REPEATS = 3


def draw_only(problem: str, workers: int) -> None:
    rng = np.random.default_rng(0)
    parameter = rng.random(2)
    for first in range(0, workers, BLOCK):
        eta = rng.standard_normal((min(BLOCK, workers - first), 2)) @ parameter
        if problem == "ridge":
            eta += 0.1 * rng.standard_normal(len(eta))
        else:
            np.less(rng.random(len(eta)), 1 / (1 + np.exp(-eta)))


def signals_only(problem: str, workers: int) -> None:
    """Draw, encode, pack, unpack, tally and decode."""
    fleet = SyntheticFleet(problem, workers)
    decode_result(send_signals(fleet, fleet.plan(method="mre-c")))


def with_pooled_fit(problem: str, workers: int) -> None:
    simulate([Experiment(problem, "mre-c", workers)])


def microseconds(job: Callable[[str, int], None], problem: str, workers: int) -> float:
    start = time.process_time()
    job(problem, workers)
    return (time.process_time() - start) / workers * 1e6


def main() -> None:
    workers = int(float(sys.argv[1])) if len(sys.argv) > 1 else 10**7
    with_pooled_fit("logistic", 1000)  # imports
    for problem in ("ridge", "logistic"):
        jobs = (draw_only, signals_only, with_pooled_fit)
        draw, signals, whole = np.min(
            [[microseconds(j, problem, workers) for j in jobs] for _ in range(REPEATS)], 0
        )
        print(
            f"{problem}: drawing {draw:.3f} µs; a simulated worker {signals:.2f} µs, "
            f"{signals / draw:.1f} times that; with the pooled fit {whole:.2f} µs"
        )
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
