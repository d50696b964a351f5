"""A vector under local privacy: a few of its entries, picked by public noise and rounded to a few levels.

One entry with the whole of epsilon is more accurate than every entry with a share of it (Wang et al., ICDE
2019). A picked entry is divided by its chance, so that the sum over workers is unbiased (Horvitz and
Thompson). Randomised response then disturbs the codes, and `decode` undoes its pull towards the middle.
"""

from functools import cached_property
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, field

from fedshot.arrays import Floats, Ints
from fedshot.protocol.noise import Noise
from fedshot.study import Positive
from fedshot.uplinks.randomised_response import replacement_chance

# The share of picks that say whether the vector was clipped, which costs as much in variance.
CLIPPING_CHANCE = 0.03
USUAL_SQUARE = 0.08  # of an entry over its bound, since statistics set that about 3.5 typical sizes out
MOST_PICKS, MOST_LEVELS = 16, 64
PICK_STREAM = 0


class Sampler(Struct, frozen=True, dict=True, kw_only=True, tag="sampler", forbid_unknown_fields=True):
    # Entries are clipped to plus or minus these.
    bounds: Annotated[list[Positive], Meta(min_length=1)] = field(name="reaches")
    chances: list[Positive]  # of each entry, and then of the report on clipping
    picks: Annotated[int, Meta(ge=1, le=MOST_PICKS)]
    levels: Annotated[int, Meta(ge=2, le=MOST_LEVELS)]
    epsilon: Positive  # that the picks share

    def __post_init__(self) -> None:
        if len(self.chances) != len(self.bounds) + 1:
            raise ValueError("a sampler needs one chance for each entry, and one more")

    @classmethod
    def within(cls, bits: int, bounds: Floats, *, weights: Floats, epsilon: float) -> "Sampler":
        """The one with the least variance in so many bits. Entries are picked in proportion to `weights`."""
        chances = [*(weights / weights.sum() * (1 - CLIPPING_CHANCE)).tolist(), CLIPPING_CHANCE]
        _, picks, levels = min(
            (_pick_variance(levels, epsilon / picks) / picks, picks, levels)
            for picks in range(1, MOST_PICKS + 1)
            for levels in range(2, MOST_LEVELS + 1)
            if picks * (levels - 1).bit_length() <= bits
        )
        return cls(bounds=bounds.tolist(), chances=chances, picks=picks, levels=levels, epsilon=epsilon)

    @property
    def entries(self) -> int:
        return len(self.bounds)

    @property
    def sizes(self) -> list[int]:
        """The number of codes in each field."""
        return [self.levels] * self.picks

    @cached_property
    def largest(self) -> float:
        """The most that a decoded number can be in size."""
        return float(self._weights.max() * self.picks * 2 / self._kept)

    @cached_property
    def variances(self) -> Floats:
        """(entries,) of a decoded entry of the usual size."""
        each = _pick_variance(self.levels, self.epsilon / self.picks) / self.picks
        return np.asarray(each * np.square(self.bounds) / self.chances[:-1])

    def encode(self, values: Floats, public: Noise) -> Ints:
        """(k, entries) values to (k, picks) codes."""
        relative = values / self.bounds
        report = np.where((np.abs(relative) > 1 + 1e-9).any(axis=1), 1.0, -1.0)
        picked = np.take_along_axis(np.column_stack([relative, report]), self._picked(public), axis=1)
        steps = (np.clip(np.nan_to_num(picked), -1, 1) + 1) * (self.levels - 1) / 2
        return np.asarray(steps + public.dither(self.picks), np.int64)

    def decode(self, codes: Ints, public: Noise) -> tuple[Floats, Floats]:
        """Unbiased estimates of the (k, entries) clipped values, and of (k,) whether they were clipped."""
        middle, picked = (self.levels - 1) / 2, self._picked(public)
        relative = ((codes - middle) / self._kept + 0.5 - public.dither(self.picks)) / middle
        relative = np.where(picked == self.entries, (relative + 1) / 2, relative)  # the report, as 0 or 1
        values = np.zeros((len(codes), self.entries + 1))
        for entry, value in zip(picked.T, relative.T, strict=True):
            values[np.arange(len(codes)), entry] += value * self._weights[entry]
        return values[:, :-1], values[:, -1]

    def clipped_std_error(self, workers: float) -> float:
        """Of the number clipped. It is exact for one pick of two levels, and rough otherwise."""
        return float(0.5 / np.tanh(self.epsilon / 2) * np.sqrt(workers / self.chances[-1]))

    @property
    def _kept(self) -> float:
        """The chance that randomised response leaves a code alone."""
        return 1 - replacement_chance(self.levels, self.epsilon / self.picks)

    @cached_property
    def _weights(self) -> Floats:
        return np.asarray(np.array([*self.bounds, 1]) / self.chances / self.picks)

    def _picked(self, public: Noise) -> Ints:
        uniform = public.stream(PICK_STREAM).uniform(self.picks)
        return np.searchsorted(np.cumsum(self.chances)[:-1], uniform, side="right")


def _pick_variance(levels: int, epsilon: float) -> float:
    """The mean square of one decoded pick, under a bound of 1."""
    replaced = replacement_chance(levels, epsilon)
    rounding = 1 / (3 * (levels - 1) ** 2)  # step²/12
    # The mean squares of a true code and of a random one, with the codes spread from -1 to 1.
    true_code = min(USUAL_SQUARE + 2 * rounding, 1) if levels > 2 else 1.0
    random_code = (levels + 1) / (3 * (levels - 1))
    return ((1 - replaced) * true_code + replaced * random_code) / (1 - replaced) ** 2 - rounding
