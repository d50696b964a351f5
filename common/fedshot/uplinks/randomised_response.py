"""Local differential privacy, by k-ary randomised response (Warner, 1965; Kairouz, Oh and Viswanath, 2014).

It is applied to the finished codes, outside the methods. So it covers every field, and holds for the
study's epsilon whatever else a plan says.
"""

import math

import numpy as np

from fedshot.arrays import Ints
from fedshot.protocol.noise import Secret
from fedshot.study import Study

MARGIN = 1e-9  # covers rounding in the chance, and the slight unevenness of a word modulo a size


def replacement_chance(size: int, epsilon: float) -> float:
    """How often a code must give way to a uniform one, to keep all outputs' odds within e^epsilon."""
    return min(size / (math.expm1(epsilon) + size) * (1 + MARGIN), 1.0)


def randomise(codes: Ints, sizes: Ints, epsilon: float, private: Secret) -> Ints:
    """[worker] Fields that can differ at all share epsilon equally."""
    fields = np.flatnonzero(sizes > 1)
    chances = [replacement_chance(size, epsilon / len(fields)) for size in sizes[fields].tolist()]
    limits = np.array([min(int(chance * 2**64), 2**64 - 1) for chance in chances], np.uint64)
    coins, uniform = np.split(private.words(2 * len(fields)), 2, axis=1)
    noised = codes.copy()
    replacements = (uniform % sizes[fields].astype(np.uint64)).astype(np.int64)
    noised[:, fields] = np.where(coins <= limits, replacements, codes[:, fields])
    return noised


def privacy_statement(study: Study) -> str:
    """What the aggregator can learn, in one line."""
    if study.epsilon is None:
        return "trusted aggregator: a signal may reveal its worker's rows to the aggregator"
    return (
        f"local differential privacy, epsilon {study.epsilon:g}: a signal changes the aggregator's odds on "
        f"anything about its worker's rows by a factor of at most {math.exp(study.epsilon):.3g}"
    )
