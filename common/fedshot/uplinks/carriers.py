"""How the quantised uplink carries integers and vectors. `factor` does the same for a Gram block."""

from abc import ABC, abstractmethod
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.protocol.blocks import Block, Integer, Measurements, RowSum, Vector
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import SIGNIFICANT_BITS, FixedPoint, Tally
from fedshot.uplinks.quantiser import WIDEST_ENTRY, Quantiser

# A row sum travels as a mean over rows, in floating point with this exponent. The protocol fixes both.
FLOATING_EXPONENT_BITS = 6
FLOATING_BOUNDS = (2.0 ** np.arange(-20, 43)).tolist()
LARGEST_ROW_SUM = 2.0**40  # that a tally can hold


class Addends(NamedTuple):
    """What some signals add to a tally."""

    by_worker: dict[str, FixedPoint]
    by_group: dict[str, FixedPoint]  # where the rows of single workers would be too large to write out


class Carrier(ABC):
    """The fields of one block."""

    block: Block
    sizes: list[int]  # the number of codes in each field

    @abstractmethod
    def encode(self, measured: Measurements, public: Noise) -> Ints:
        """(k, fields)."""

    @abstractmethod
    def addends(self, codes: dict[str, Ints], public: Noise, groups: Ints) -> Addends:
        """From the codes of every block, by name."""

    @abstractmethod
    def read(self, tally: Tally, sums: Sums) -> None:
        """Enter the block in `sums`."""

    def _tally_names(self) -> tuple[str, str, str]:
        """Of the block's own sum, of the workers who clipped it, and of their squared bounds."""
        return self.block.name, f"{self.block.name}: clipped", f"{self.block.name}: squared bounds"


class IntegerCarrier(Carrier):
    block: Integer

    def __init__(self, block: Integer) -> None:
        self.block, self.sizes = block, [block.codes]

    def encode(self, measured: Measurements, public: Noise) -> Ints:
        return np.asarray(measured[self.block.name][:, None] - self.block.lowest)

    def decode(self, codes: Ints) -> Ints:
        return codes[:, 0] + self.block.lowest

    def addends(self, codes: dict[str, Ints], public: Noise, groups: Ints) -> Addends:
        return Addends({self.block.name: FixedPoint.whole(self.decode(codes[self.block.name]))}, {})

    def read(self, tally: Tally, sums: Sums) -> None:
        sums.blocks[self.block.name] = tally[self.block.name][:, 0]


class VectorCarrier(Carrier):
    block: Vector | RowSum

    def __init__(self, block: Vector | RowSum, quantiser: Quantiser) -> None:
        if quantiser.entries != block.entries:
            raise ValueError(f"the quantiser of the {block.name} needs {block.entries} entries")
        self.block, self.quantiser, self.sizes = block, quantiser, quantiser.sizes

    def encode(self, measured: Measurements, public: Noise) -> Ints:
        return self.quantiser.encode(measured[self.block.name], public.stream(self.block.stream))

    def decode(self, codes: Ints, public: Noise) -> Floats:
        return self.quantiser.decode(codes, public.stream(self.block.stream))

    def addends(self, codes: dict[str, Ints], public: Noise, groups: Ints) -> Addends:
        values, clipped, squared_bounds = self._tally_names()
        quantiser, own = self.quantiser, codes[self.block.name]
        tables = {
            values: FixedPoint.of(self.decode(own, public), quantiser.largest),
            clipped: FixedPoint.whole(quantiser.clipped(own).astype(np.int64)),
            squared_bounds: FixedPoint.of(quantiser.bound(own) ** 2, max(quantiser.bounds) ** 2),
        }
        return Addends(tables, {})

    def read(self, tally: Tally, sums: Sums) -> None:
        name, clipped, squared_bounds = self._tally_names()
        sums.blocks[name] = tally[name]
        sums.clipped[name] = float(tally[clipped].sum())
        sums.variances[name] = self.quantiser.variances * tally[squared_bounds].sum()


class RowSumCarrier(VectorCarrier):
    """The mean over rows has about the same size at every worker, so that is sent, and multiplied back."""

    def __init__(self, block: RowSum, plan: Plan) -> None:
        width = msgspec.convert(
            plan.settings.get(block.key), Annotated[int, msgspec.Meta(ge=1, le=WIDEST_ENTRY)]
        )
        entries = block.entries
        super().__init__(
            block, Quantiser(widths=[width] * entries, scales=[1.0] * entries, bounds=FLOATING_BOUNDS)
        )
        self._mean_rows = plan.study.mean_rows

    def encode(self, measured: Measurements, public: Noise) -> Ints:
        means = measured[self.block.name] * (self._mean_rows / measured["rows"][:, None])
        return super().encode({self.block.name: means}, public)

    def addends(self, codes: dict[str, Ints], public: Noise, groups: Ints) -> Addends:
        values, clipped, squared_bounds = self._tally_names()
        own, weights = codes[self.block.name], (codes["rows"] + 1) / self._mean_rows
        sums, bounds = self.decode(own, public) * weights, self.quantiser.bound(own)[:, None] * weights
        too_large = self.quantiser.clipped(own) | (np.abs(sums).max(axis=1) > LARGEST_ROW_SUM)
        tables = {
            values: FixedPoint.wide(np.clip(sums, -LARGEST_ROW_SUM, LARGEST_ROW_SUM)),
            clipped: FixedPoint.whole(too_large.astype(np.int64)),
            squared_bounds: FixedPoint.wide(np.minimum(bounds**2, LARGEST_ROW_SUM)),
        }
        return Addends(tables, {})

    def read(self, tally: Tally, sums: Sums) -> None:
        super().read(tally, sums)
        step = 2.0**-SIGNIFICANT_BITS  # of the tally, which rounds too
        sums.variances[self.block.name] += sums.workers * step**2 / 12
