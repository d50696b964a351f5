"""Blocks: the named parts of what a worker measures. They are all that a statistic and an uplink agree on.

The statistic knows what a block means, and needs only its sum over workers. The uplink knows its shape, and
decides how it becomes bits. Fields are written in the order of the blocks.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fedshot.arrays import Floats
from fedshot.protocol.noise import BASE_STREAM

# What k workers measured, by block name.
Measurements = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Integer:
    """(k,) whole numbers from `lowest` to `highest`, which arrive exactly."""

    name: str
    lowest: int = 0
    highest: int
    spare_codes: int = 0  # that the field has room for, and no worker sends

    @property
    def codes(self) -> int:
        return self.highest - self.lowest + 1 + self.spare_codes


@dataclass(frozen=True, kw_only=True)
class Real:
    """Real numbers, which arrive without bias but with noise."""

    name: str
    # Where in the plan's settings the uplink describes this block's code. Blocks may share a key. The
    # protocol fixes the existing ones, such as "channel", and they mean nothing more.
    key: str
    stream: int = BASE_STREAM  # of public noise, for the uplink's own use
    fewest_bits: int  # below which rounding leaves nothing of use
    most_bits: int | None = None


@dataclass(frozen=True, kw_only=True)
class Vector(Real):
    """(k, entries) numbers whose size the plan can foresee."""

    entries: int


@dataclass(frozen=True, kw_only=True)
class RowSum(Real):
    """(k, entries) sums over a worker's rows, divided by the study's `mean_rows`. They may have any size.

    The signal must also have the integer block "rows".
    """

    entries: int


@dataclass(frozen=True, kw_only=True)
class Gram(Real):
    """The (columns, columns) matrix AᵀA, such as a curvature. It is measured as A, (k, n, columns)."""

    columns: int
    d: int  # the coefficients, whose columns come first; only the first d rows of AᵀA are needed
    # Whether the uplink may save bits with a random, unbiased sketch of lower rank. Even if not, it has no
    # other way to carry a worker that has more rows than the study declares.
    sketchable: bool


Block = Integer | Vector | RowSum | Gram


@dataclass(frozen=True, kw_only=True)
class Magnitude:
    """How large a block is expected to be, from which an uplink chooses its ranges.

    A worker's size is its largest entry in size, each entry taken over its scale. A Gram's entries are those
    of A's triangular factor.
    """

    scales: Floats | float = 1.0  # each entry's typical size
    smallest: float  # a size below this needs no finer resolution
    largest: float  # a size above this is clipped
    cutoff: float | None = None  # clip here instead, where a wide range costs much noise
    bounded: bool = False  # no worker can pass `largest`
    importance: float = 1.0  # what an error in one entry costs, beside the other blocks'


def integer_bits(blocks: Iterable[Block]) -> int:
    """What the integers among these take."""
    return sum((block.codes - 1).bit_length() for block in blocks if isinstance(block, Integer))
