"""The plain uplink: every entry of every block, rounded without bias. The aggregator can read each signal."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
import numpy as np

from fedshot.arrays import Bools, Ints
from fedshot.protocol.bits import Layout
from fedshot.protocol.blocks import Block, Gram, Integer, Magnitude, Measurements, Real, RowSum, integer_bits
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import FixedPoint, Tally
from fedshot.protocol.uplink import Received, Uplink
from fedshot.study import Study
from fedshot.uplinks.allocation import allocate
from fedshot.uplinks.carriers import Carrier, IntegerCarrier, RowSumCarrier, VectorCarrier
from fedshot.uplinks.factor import FactorCarrier
from fedshot.uplinks.quantiser import Quantiser


class Quantised(Uplink):
    """Each block has a carrier, which owns a run of the signal's fields."""

    shows_each_signal = True

    def __init__(self, plan: Plan, blocks: Sequence[Block]) -> None:
        super().__init__(plan, blocks)
        self.carriers = {block.name: _carrier(block, plan) for block in blocks}
        self.layout = Layout([size for carrier in self.carriers.values() for size in carrier.sizes])
        self.keys = {block.key for block in blocks if isinstance(block, Real)}
        self.keys |= {"rank" for block in blocks if isinstance(block, Gram)}
        ends = accumulate((len(carrier.sizes) for carrier in self.carriers.values()), initial=0)
        self._fields = {name: slice(*span) for name, span in zip(self.carriers, pairwise(ends), strict=True)}

    @classmethod
    def privacy(cls, study: Study) -> str:
        return "trusted aggregator: a signal may reveal its worker's rows to the aggregator"

    @classmethod
    def fewest_bits(cls, blocks: Sequence[Block]) -> int:
        return integer_bits(blocks) + sum(block.fewest_bits for block in blocks if isinstance(block, Real))

    @classmethod
    def choose(
        cls, draft: Plan, blocks: Sequence[Block], magnitudes: Mapping[str, Magnitude]
    ) -> dict[str, Any]:
        return allocate(draft, blocks, magnitudes)

    def encode(self, measured: Measurements, public: Noise) -> Ints:
        codes = np.empty((len(public), len(self.layout.sizes)), np.int64, order="F")
        for name, carrier in self.carriers.items():
            codes[:, self._fields[name]] = carrier.encode(measured, public)
        return codes

    def spare_codes(self) -> Ints | None:
        """A clipped vector has an entry at an end of its range. These say "clipped", and have none."""
        codes = np.zeros((2, len(self.layout.sizes)), np.int64)
        for name, carrier in self.carriers.items():
            if isinstance(carrier, VectorCarrier | FactorCarrier) and not carrier.quantiser.bounded:
                clipped, middles = len(carrier.quantiser.bounds), np.array(carrier.sizes[1:]) // 2
                codes[:, self._fields[name]] = [[clipped, *middles], [clipped, *middles - 1]]
                return codes
        return None

    def impossible(self, codes: Ints) -> Bools:
        impossible = super().impossible(codes)
        for block in self.blocks:
            if isinstance(block, Integer) and block.spare_codes:
                impossible |= codes[:, self._fields[block.name].start] > block.highest - block.lowest
        return impossible

    def tally(self, codes: Ints, public: Noise) -> Tally:
        groups, by_block = self.groups(public), self._by_block(codes)
        by_worker = {"workers": FixedPoint.whole(np.ones(len(codes), np.int64))}
        by_group: dict[str, FixedPoint] = {}
        for carrier in self.carriers.values():
            addends = carrier.addends(by_block, public, groups)
            by_worker |= addends.by_worker
            by_group |= addends.by_group
        return Tally.of(len(codes), groups, by_worker).with_tables(by_group)

    def sums(self, tally: Tally, names: Sequence[str]) -> Sums:
        sums = Sums(groups=tally.groups, group_sizes=tally["workers"][:, 0])
        for name in names:
            self.carriers[name].read(tally, sums)
        return sums

    def decode(self, codes: Ints, public: Noise) -> Received:
        values: dict[str, Any] = {}
        largest, clipped = 1.0, np.zeros(len(codes), bool)
        for name, own in self._by_block(codes).items():
            match self.carriers[name]:
                case IntegerCarrier() as carrier:
                    values[name] = carrier.decode(own)
                case VectorCarrier() as carrier:
                    values[name] = carrier.decode(own, public)
                    largest = max(largest, carrier.quantiser.largest)
                    clipped |= carrier.quantiser.clipped(own)
        return Received(values=values, largest=largest, clipped=clipped * 1.0)

    def _by_block(self, codes: Ints) -> dict[str, Ints]:
        return {name: codes[:, fields] for name, fields in self._fields.items()}


def _carrier(block: Block, plan: Plan) -> Carrier:
    match block:
        case Integer():
            return IntegerCarrier(block)
        case RowSum():
            return RowSumCarrier(block, plan)
        case Gram():
            return FactorCarrier(block, plan)
    return VectorCarrier(block, msgspec.convert(plan.settings.get(block.key), Quantiser))
