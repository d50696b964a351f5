"""k-ary randomised response (Warner, 1965; Kairouz, Oh and Viswanath, 2014).

A code gives way to a uniform one so often that no output is more than e^epsilon times as likely under one
true code as under another.
"""

import math

import numpy as np

from fedshot.arrays import Ints
from fedshot.protocol.noise import Secret

MARGIN = 1e-9  # covers rounding in the chance, and the slight unevenness of a word modulo a size


def replacement_chance(size: int, epsilon: float) -> float:
    """For a field with `size` codes."""
    return min(size / (math.expm1(epsilon) + size) * (1 + MARGIN), 1.0)


def randomise(codes: Ints, sizes: Ints, epsilon: float, secret: Secret) -> Ints:
    """[worker] Fields that can differ at all share epsilon equally."""
    fields = np.flatnonzero(sizes > 1)
    chances = [replacement_chance(size, epsilon / len(fields)) for size in sizes[fields].tolist()]
    limits = np.array([min(int(chance * 2**64), 2**64 - 1) for chance in chances], np.uint64)
    coins, uniform = np.split(secret.words(2 * len(fields)), 2, axis=1)
    noised = codes.copy()
    replacements = (uniform % sizes[fields].astype(np.uint64)).astype(np.int64)
    noised[:, fields] = np.where(coins <= limits, replacements, codes[:, fields])
    return noised
