"""The uplink of a study with `epsilon`: local differential privacy.

All vectors are put end to end, and a `Sampler` picks a few entries from them. Randomised response is then
applied to every field of the finished signal. It reads only the study's epsilon, so no plan can exempt a
field from it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.protocol.bits import Layout
from fedshot.protocol.blocks import Block, Integer, Magnitude, Measurements, Vector, integer_bits
from fedshot.protocol.noise import Noise, Secret
from fedshot.protocol.plan import Plan
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import FixedPoint, Tally
from fedshot.protocol.uplink import Received, Uplink
from fedshot.study import Study
from fedshot.uplinks.carriers import IntegerCarrier
from fedshot.uplinks.randomised_response import randomise
from fedshot.uplinks.sampler import Sampler


class LocallyPrivate(Uplink):
    """The integers come first, and then the picks. Noise leaves nothing of an integer, so it has no sum."""

    shows_each_signal = True

    def __init__(self, plan: Plan, blocks: Sequence[Block]) -> None:
        super().__init__(plan, blocks)
        self.integers = [IntegerCarrier(block) for block in blocks if isinstance(block, Integer)]
        self.vectors = [block for block in blocks if isinstance(block, Vector)]
        if len(self.integers) + len(self.vectors) < len(blocks):
            raise ValueError("under an epsilon a signal must be bounded, and this one is not")
        self.keys, self._stream = {self.vectors[0].key}, self.vectors[0].stream
        sampler = msgspec.convert(plan.settings.get(self.vectors[0].key), Sampler)
        if sampler.entries != sum(block.entries for block in self.vectors):
            raise ValueError("the sampler must have one bound for each entry")
        self.layout = Layout([*(carrier.sizes[0] for carrier in self.integers), *sampler.sizes])
        picks_share = sampler.picks / np.count_nonzero(self.layout.sizes > 1)
        self.sampler = msgspec.structs.replace(sampler, epsilon=float(_epsilon(plan.study) * picks_share))

    @classmethod
    def privacy(cls, study: Study) -> str:
        return (
            f"local differential privacy, epsilon {study.epsilon:g}: a signal changes the aggregator's odds "
            f"on anything about its worker's rows by a factor of at most {math.exp(_epsilon(study)):.3g}"
        )

    @classmethod
    def fewest_bits(cls, blocks: Sequence[Block]) -> int:
        return integer_bits(blocks) + 1

    @classmethod
    def entry_variance(cls, draft: Plan) -> float:
        lone = Sampler.within(draft.bits, np.ones(1), weights=np.ones(1), epsilon=_epsilon(draft.study))
        return float(lone.variances[0])

    @classmethod
    def choose(
        cls, draft: Plan, blocks: Sequence[Block], magnitudes: Mapping[str, Magnitude]
    ) -> dict[str, Any]:
        """Noise costs least if each entry's chance is in proportion to its bound times its importance."""
        vectors, bounds, weights = [block for block in blocks if isinstance(block, Vector)], [], []
        for block in vectors:
            size = magnitudes[block.name]
            bounds.append(np.broadcast_to(size.scales, block.entries) * (size.cutoff or size.largest))
            weights.append(bounds[-1] * size.importance)
        bits = min(draft.bits - integer_bits(blocks), sum(block.most_bits or draft.bits for block in vectors))
        sampler = Sampler.within(
            bits, np.concatenate(bounds), weights=np.concatenate(weights), epsilon=_epsilon(draft.study)
        )
        return {vectors[0].key: msgspec.to_builtins(sampler)}

    def encode(self, measured: Measurements, public: Noise) -> Ints:
        values = np.hstack([measured[block.name] for block in self.vectors])
        picks = self.sampler.encode(values, public.stream(self._stream))
        return np.hstack([*(carrier.encode(measured, public) for carrier in self.integers), picks])

    def protect(self, codes: Ints, secret: Secret) -> Ints:
        return randomise(codes, self.layout.sizes, _epsilon(self.plan.study), secret)

    def decode(self, codes: Ints, public: Noise) -> Received:
        values, clipped = self.sampler.decode(codes[:, len(self.integers) :], public.stream(self._stream))
        integers = {own.block.name: own.decode(codes[:, [place]]) for place, own in enumerate(self.integers)}
        return Received(
            values=integers | self._by_block(values), largest=self.sampler.largest, clipped=clipped
        )

    def tally(self, codes: Ints, public: Noise) -> Tally:
        received = self.decode(codes, public)
        tables = {
            block.name: FixedPoint.of(received.values[block.name], received.largest) for block in self.vectors
        }
        tables["clipped"] = FixedPoint.of(received.clipped, received.largest)
        tables["workers"] = FixedPoint.whole(np.ones(len(codes), np.int64))
        return Tally.of(len(codes), self.groups(public), tables)

    def sums(self, tally: Tally, names: Sequence[str]) -> Sums:
        sizes, wanted = tally["workers"][:, 0], [block.name for block in self.vectors if block.name in names]
        return Sums(
            groups=tally.groups,
            group_sizes=sizes,
            blocks={name: tally[name] for name in wanted},
            variances=self._by_block(self.sampler.variances * sizes.sum()),
            clipped=dict.fromkeys(wanted, float(tally["clipped"].sum())),
            clipped_std_error=self.clipped_std_error(sizes.sum()),
        )

    def clipped_std_error(self, workers: float) -> float:
        return self.sampler.clipped_std_error(workers)

    def _by_block(self, values: Floats) -> dict[str, Any]:
        parts = np.split(
            values, np.cumsum([block.entries for block in self.vectors[:-1]], dtype=int), axis=-1
        )
        return {block.name: part for block, part in zip(self.vectors, parts, strict=True)}


def _epsilon(study: Study) -> float:
    assert study.epsilon is not None
    return study.epsilon
