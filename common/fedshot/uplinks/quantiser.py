"""A vector in few bits: one shared exponent, and entries rounded with subtractive dither.

The exponent picks the smallest of the plan's bounds that holds the vector. Each entry is then placed on an
even grid within that bound. The worker adds a uniform number before it rounds, and the aggregator, which can
repeat that number, takes it away again. The error is then uniform over one step, with variance step²/12,
whatever the value (Schuchman, 1964).
"""

import math
from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field

from fedshot.arrays import Bools, Floats, Ints
from fedshot.protocol.noise import Noise
from fedshot.study import Positive

WIDEST_ENTRY = 48  # bits; a float has 53, and the dither needs some
WIDEST_EXPONENT = 8


class Quantiser(Struct, frozen=True, dict=True, kw_only=True, tag="quantiser", forbid_unknown_fields=True):
    """Entry j lies on a grid of 2^widths[j] points, from -scales[j]·bound to scales[j]·bound."""

    widths: Annotated[list[Annotated[int, Meta(ge=1, le=WIDEST_ENTRY)]], Meta(min_length=1)]
    scales: list[Positive]
    # Rising. The exponent after the last says that the vector was clipped.
    bounds: Annotated[list[Positive], Meta(min_length=1, max_length=255)] = field(name="reaches")
    bounded: bool = False  # the last bound holds every vector, so there is no such exponent

    def __post_init__(self) -> None:
        if len(self.widths) != len(self.scales):
            raise ValueError("a quantiser needs one scale for each width")

    @classmethod
    def within(
        cls, bits: int, scales: Floats, *, smallest: float, largest: float, bounded: bool
    ) -> "Quantiser":
        """The one with the least error in so many bits, for sizes from `smallest` to `largest` scales."""
        ratio = max(largest / smallest, 1)
        exponent_bits = 0 if bounded else _best_exponent_bits(bits, len(scales), ratio)
        bounds = np.geomspace(largest, largest / ratio, max(2**exponent_bits - 1, 1))[::-1]
        widths = _best_widths(bits - exponent_bits, scales)
        return cls(widths=widths.tolist(), scales=scales.tolist(), bounds=bounds.tolist(), bounded=bounded)

    @property
    def entries(self) -> int:
        return len(self.widths)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of codes in each field: the exponent, and then the entries."""
        return [len(self.bounds) + (not self.bounded), *(1 << width for width in self.widths)]

    @cached_property
    def largest(self) -> float:
        """The most that a decoded entry can be in size. With one bit, dither doubles it."""
        return 2 * max(self.bounds) * max(self.scales)

    @cached_property
    def variances(self) -> Floats:
        """(entries,) of the rounding error, under a bound of 1."""
        return np.asarray(self._steps**2 / 12)

    def encode(self, values: Floats, public: Noise) -> Ints:
        """(k, entries) values to (k, 1 + entries) codes."""
        relative = values / self._scales
        size = np.abs(relative).max(axis=1)
        # Counting is several times faster than a binary search. NaN passes every bound.
        exponents = (~(size <= self._bounds[: self.sizes[0] - 1, None])).sum(axis=0, dtype=np.uint8)
        # A vector that is too large shrinks as a whole, and keeps its direction.
        relative /= np.maximum(self._bounds.take(exponents), size)[:, None]
        codes = np.empty_like(relative, np.int64, shape=(len(values), 1 + self.entries))
        codes[:, 0] = exponents
        codes[:, 1:] = np.minimum(
            (relative + 1) * self._middles + public.dither(self.entries), 2 * self._middles
        )
        return codes

    def decode(self, codes: Ints, public: Noise) -> Floats:
        """(k, entries) values, unbiased unless they were clipped."""
        steps = np.multiply.outer(self._steps, self.bound(codes)).T
        return np.asarray((codes[:, 1:] - (self._middles - 0.5) - public.dither(self.entries)) * steps)

    def bound(self, codes: Ints) -> Floats:
        """(k,) the one that each vector used."""
        return np.asarray(self._bounds.take(codes[:, 0]))

    def clipped(self, codes: Ints) -> Bools:
        return np.asarray(codes[:, 0] == len(self.bounds))

    @cached_property
    def _bounds(self) -> Floats:
        """By exponent."""
        return np.array([*self.bounds, self.bounds[-1]])

    @cached_property
    def _scales(self) -> Floats:
        return np.array(self.scales)

    @cached_property
    def _middles(self) -> Floats:
        """Where zero lies among each entry's codes."""
        return np.asarray((2.0 ** np.array(self.widths) - 1) / 2)

    @cached_property
    def _steps(self) -> Floats:
        return np.asarray(self._scales / self._middles)


def _best_exponent_bits(bits: int, entries: int, ratio: float) -> int:
    """More bounds fit each vector more closely, and leave fewer bits for its entries.

    If neighbouring bounds are a factor r apart and sizes fall evenly between them on a log scale, the mean of
    (bound/size)² is (r² − 1)/(2·log r). Bounds closer than a factor 2 gain little, and slow the encoder.
    """
    variances = {}
    for exponent_bits in range(1, min(bits - entries, WIDEST_EXPONENT) + 1):
        # A lone bound sits at the top of the whole range, which wastes twice the span of two.
        log_gap = math.log(ratio) / max(2**exponent_bits - 2, 0.5)
        slack = math.expm1(2 * log_gap) / (2 * log_gap) if log_gap else 1.0
        width = min((bits - exponent_bits) / entries, WIDEST_ENTRY)
        variances[exponent_bits] = slack / (2**width - 1) ** 2
        if log_gap <= math.log(2) * (1 + 1e-9):
            break
    return min(variances, key=variances.__getitem__)


def _best_widths(bits: int, scales: Floats) -> Ints:
    """Each entry gets one bit, and each further bit goes to the entry whose step is then the largest."""
    steps = scales[:, None] / (2.0 ** np.arange(1, WIDEST_ENTRY) - 1)
    largest_first = np.argsort(-steps, axis=None, kind="stable")[: bits - len(scales)]
    return 1 + np.bincount(largest_first // (WIDEST_ENTRY - 1), minlength=len(scales))
