"""Vectors in few bits: one shared exponent, and entries rounded with subtractive dither."""

from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats, Ints
from fedshot.protocol.noise import Noise
from fedshot.study import Positive
from fedshot.uplinks.base import Received

WIDEST_ENTRY = 48


class Quantiser(Struct, frozen=True, dict=True, tag="quantiser", forbid_unknown_fields=True):
    """The first field picks the smallest reach that holds the vector; one past the last says "clipped".

    Entry j then lies on an even grid of 2^widths[j] points over ±scales[j]·reach. Its error is uniform over
    one step, whatever the value.
    """

    widths: Annotated[list[Annotated[int, Meta(ge=1, le=WIDEST_ENTRY)]], Meta(min_length=1)]
    scales: list[Positive]
    reaches: Annotated[list[Positive], Meta(min_length=1, max_length=255)]  # ascending
    bounded: bool = False  # the last reach holds every vector, so no code says "clipped"

    def __post_init__(self) -> None:
        if len(self.widths) != len(self.scales):
            raise ValueError("a quantiser needs one scale for each width")

    @classmethod
    def fitted(cls, scales: Floats, bits: int, low: float, high: float, exponent_bits: int) -> "Quantiser":
        """For entries of about these scales, with reaches from `low` to `high`.

        Each entry gets one bit, and the other bits go to those whose error is largest.
        """
        spare = min(bits - exponent_bits - len(scales), (WIDEST_ENTRY - 1) * len(scales))
        errors = scales[:, None] / (2.0 ** np.arange(1, WIDEST_ENTRY) - 1)
        chosen = np.argsort(-errors, axis=None, kind="stable")[:spare] // (WIDEST_ENTRY - 1)
        widths = 1 + np.bincount(chosen, minlength=len(scales))
        reaches = np.geomspace(high, min(low, high), 2**exponent_bits - 1)[::-1]
        return cls(widths.tolist(), scales.tolist(), reaches.tolist())

    @property
    def entries(self) -> int:
        return len(self.widths)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of codes in each field."""
        return [len(self.reaches) + (not self.bounded), *(1 << width for width in self.widths)]

    @cached_property
    def _grid(self) -> tuple[Floats, Floats, Floats]:
        half = (2.0 ** np.array(self.widths) - 1) / 2
        return np.array([*self.reaches, self.reaches[-1]]), np.array(self.scales), half

    def encode(self, values: Floats, public: Noise) -> Ints:
        """(k, entries) values to (k, 1 + entries) codes."""
        reaches, scales, half = self._grid
        relative = values / scales
        size = np.abs(relative).max(axis=1)
        # Counting is several times faster than a binary search. NaN passes every reach.
        exponent = (~(size <= reaches[: self.sizes[0] - 1, None])).sum(axis=0, dtype=np.uint8)
        # A vector that is too large shrinks as a whole, and keeps its direction.
        relative /= np.maximum(reaches.take(exponent), size)[:, None]
        codes = np.empty_like(relative, np.int64, shape=(len(values), 1 + self.entries))
        codes[:, 0] = exponent
        codes[:, 1:] = np.minimum((relative + 1) * half + public.dither(self.entries), 2 * half)
        return codes

    def decode(self, codes: Ints, public: Noise) -> Received:
        half = self._grid[2]
        values = (codes[:, 1:] - (half - 0.5) - public.dither(self.entries)) * self.steps(codes)
        return Received(values, (codes[:, 0] == len(self.reaches)).astype(np.float64))

    def reach(self, codes: Ints) -> Floats:
        return np.asarray(self._grid[0][codes[:, 0]])

    @property
    def variances(self) -> Floats:
        """(entries,) of the rounding error, for a reach of 1."""
        _, scales, half = self._grid
        return np.asarray((scales / half) ** 2 / 12)

    def steps(self, codes: Ints) -> Floats:
        """(k, entries) grid steps. An entry's error has variance step²/12."""
        reaches, scales, half = self._grid
        return np.multiply.outer(scales / half, reaches.take(codes[:, 0])).T
