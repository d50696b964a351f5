"""Single and half precision, read as the decimals that they stand for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedshot.arrays import Floats, Ints

BLOCK = 1 << 14  # values converted at once: the block stays in cache
POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # those that a float64 holds exactly


def as_decimals(narrow: NDArray[np.floating[Any]]) -> Floats:
    """For each, the shortest decimal that rounds to it: 0.1, where a cast gives 0.10000000149011612.

    This is what printing and parsing each value would give, several times as fast.
    """
    wide = narrow.astype(np.float64)
    sure_digits = int(np.finfo(narrow.dtype).precision)  # any shorter decimal is found among these too
    with np.errstate(all="ignore"):
        for first in range(0, len(wide), BLOCK):
            block, stored = wide[first : first + BLOCK], narrow[first : first + BLOCK]
            exponents = np.floor(np.log10(np.abs(block))).astype(np.int64)
            rows = np.flatnonzero(np.isfinite(block) & (block != 0))
            for digits in range(sure_digits, sure_digits + 4):
                decimals = _rounded(block[rows], digits - 1 - exponents[rows])
                fits = decimals.astype(narrow.dtype) == stored[rows]
                block[rows[fits]] = decimals[fits]
                rows = rows[~fits]
    return wide


def _rounded(values: Floats, places: Ints) -> Floats:
    """Negative places round to tens, hundreds and so on. One of the two factors is always 1."""
    up, down = POWERS_OF_TEN.take(places, mode="clip"), POWERS_OF_TEN.take(-places, mode="clip")
    return np.asarray(np.rint(values * up / down) * down / up)
