"""Vectors under local privacy: a few entries, picked by public noise and rounded to a few levels.

`privacy.randomise` then disturbs the codes, and `decode` undoes its pull towards the middle. One entry with
the whole budget is more accurate than every entry with a share of it (Wang et al., ICDE 2019).
"""

from functools import cached_property
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats, Ints
from fedshot.protocol.noise import Noise
from fedshot.study import Positive
from fedshot.uplinks.base import Received
from fedshot.uplinks.randomised_response import replacement_chance

CLIP_SHARE = 0.03  # of picks report whether the vector was clipped
USUAL_SQUARE = 0.08  # of an entry, over its squared reach
MOST_PICKS, MOST_LEVELS = 16, 64


class Sampler(Struct, frozen=True, dict=True, tag="sampler", forbid_unknown_fields=True):
    """The signal must have no other field with more than one code, since all such fields share epsilon."""

    ENOUGH_BITS: ClassVar[int] = 32

    reaches: Annotated[list[Positive], Meta(min_length=1)]  # entries are clipped to ± these
    chances: list[Positive]  # of each entry, then of the report on clipping
    picks: Annotated[int, Meta(ge=1, le=MOST_PICKS)]
    levels: Annotated[int, Meta(ge=2, le=MOST_LEVELS)]
    epsilon: Positive

    def __post_init__(self) -> None:
        if len(self.chances) != len(self.reaches) + 1:
            raise ValueError("a sampler needs one chance for each entry, and one more")

    @classmethod
    def fitted(cls, reaches: Floats, bits: int, epsilon: float, chances: Floats | None = None) -> "Sampler":
        """With the least variance that the budget allows. By default, wide entries are picked more often."""
        chances = reaches if chances is None else chances
        shares = [*(chances / chances.sum() * (1 - CLIP_SHARE)).tolist(), CLIP_SHARE]
        options = [
            (_pick_variance(levels, epsilon / picks) / picks, picks, levels)
            for picks in range(1, MOST_PICKS + 1)
            for levels in range(2, MOST_LEVELS + 1)
            if picks * (levels - 1).bit_length() <= bits
        ]
        return cls(reaches.tolist(), shares, *min(options)[1:], epsilon)

    @property
    def entries(self) -> int:
        return len(self.reaches)

    @property
    def sizes(self) -> list[int]:
        return [self.levels] * self.picks

    @cached_property
    def variances(self) -> Floats:
        """(entries,) of a decoded entry of the usual size."""
        each = _pick_variance(self.levels, self.epsilon / self.picks) / self.picks
        return np.asarray(each * np.square(self.reaches) / self.chances[:-1])

    def encode(self, values: Floats, public: Noise) -> Ints:
        relative = values / self.reaches
        clipped = np.where((np.abs(relative) > 1 + 1e-9).any(axis=1), 1.0, -1.0)
        picked = np.take_along_axis(np.column_stack([relative, clipped]), self._picked(public), axis=1)
        steps = (np.clip(np.nan_to_num(picked), -1, 1) + 1) * (self.levels - 1) / 2
        return np.asarray(steps + public.dither(self.picks), np.int64)

    def decode(self, codes: Ints, public: Noise) -> Received:
        half, kept = (self.levels - 1) / 2, 1 - replacement_chance(self.levels, self.epsilon / self.picks)
        picked, relative = (
            self._picked(public),
            ((codes - half) / kept + 0.5 - public.dither(self.picks)) / half,
        )
        relative = np.where(picked == self.entries, (relative + 1) / 2, relative)
        weights = np.array([*self.reaches, 1]) / self.chances / self.picks
        values = np.zeros((len(codes), self.entries + 1))
        for entry, value in zip(picked.T, relative.T, strict=True):
            values[np.arange(len(codes)), entry] += value * weights[entry]
        return Received(values[:, :-1], values[:, -1])

    def _picked(self, public: Noise) -> Ints:
        return np.searchsorted(
            np.cumsum(self.chances)[:-1], public.stream(0).uniform(self.picks), side="right"
        )


def clipping_noise(epsilon: float, workers: int) -> float:
    """About the standard error of the share of clipped signals, as a sampler reports it."""
    return float(0.5 / np.tanh(epsilon / 2) / np.sqrt(CLIP_SHARE * workers))


def _pick_variance(levels: int, epsilon: float) -> float:
    """The mean square of one decoded pick, for a reach of 1."""
    replaced, rounding = replacement_chance(levels, epsilon), 1 / (3 * (levels - 1) ** 2)
    uniform = (levels + 1) / (3 * (levels - 1))
    code = min(USUAL_SQUARE + 2 * rounding, 1) if levels > 2 else 1.0
    return ((1 - replaced) * code + replaced * uniform) / (1 - replaced) ** 2 - rounding
