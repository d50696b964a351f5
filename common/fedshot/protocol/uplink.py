"""The interface of an uplink: how blocks become bits, and bits become sums. It never knows what they mean."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.protocol.bits import Layout
from fedshot.protocol.blocks import Block, Gram, Integer, Magnitude, Measurements
from fedshot.protocol.noise import Noise, Secret
from fedshot.protocol.plan import Plan
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import MAX_GROUPS, Tally
from fedshot.study import Study

# Standard errors from g groups are good to 1/√(2g): 2% with the most, and 9% with the fewest. Between the
# two, a tally is held to so many numbers, or to more if the study has only one plan.
FEWEST_GROUPS, TALLY_SIZE, LONE_TALLY_SIZE = 64, 1 << 20, 1 << 22


@dataclass(frozen=True, kw_only=True)
class Received:
    """Each worker's own blocks, as the aggregator reads them."""

    values: Measurements  # unbiased, unless clipped
    largest: float  # the most that a real number among them can be, in size
    clipped: Floats  # (k,) whose sum estimates the number of workers that clipped a block


class Uplink(ABC):
    """Built from a plan, and never changed. Plans come from the network, so a bad one raises ValueError."""

    shows_each_signal: ClassVar[bool] = False  # True if it has `decode`

    layout: Layout  # the signal's fields
    keys: set[str]  # those of the plan's settings that it read

    def __init__(self, plan: Plan, blocks: Sequence[Block]) -> None:
        self.plan, self.blocks = plan, blocks

    @classmethod
    @abstractmethod
    def privacy(cls, study: Study) -> str:
        """What the aggregator can learn, in one line."""

    @classmethod
    @abstractmethod
    def fewest_bits(cls, blocks: Sequence[Block]) -> int:
        """[analyst] The smallest budget that carries these blocks."""

    @classmethod
    def entry_variance(cls, draft: Plan) -> float:
        """[analyst] The noise in a lone number between -1 and 1, if it had the whole budget."""
        return 0.0

    @classmethod
    @abstractmethod
    def choose(
        cls, draft: Plan, blocks: Sequence[Block], magnitudes: Mapping[str, Magnitude]
    ) -> dict[str, Any]:
        """[analyst] Spend the budget: the settings that the plan will carry for the uplink."""

    @abstractmethod
    def encode(self, measured: Measurements, public: Noise) -> Ints:
        """[worker] (k, fields) codes."""

    def protect(self, codes: Ints, secret: Secret) -> Ints:
        """[worker] Hide the finished codes, with noise that only the worker knows."""
        return codes

    def spare_codes(self) -> Ints | None:
        """(2, fields) two signals that no answer gives, with which a worker can abstain.

        None if there are no such. The signal is then bounded whatever the rows, and every worker answers.
        """
        return None

    def impossible(self, codes: Ints) -> Bools:
        """[aggregator] Which signals no worker would send."""
        return self.layout.impossible(codes)

    @abstractmethod
    def tally(self, codes: Ints, public: Noise) -> Tally:
        """[aggregator] Add up each block within each group of workers."""

    @abstractmethod
    def sums(self, tally: Tally, names: Sequence[str]) -> Sums:
        """[aggregator] Read these blocks from such a tally."""

    def decode(self, codes: Ints, public: Noise) -> Received:
        """[aggregator] Each signal by itself, for a statistic that `needs_each_signal`."""
        raise NotImplementedError(f"{type(self).__name__} shows only sums")

    def clipped_std_error(self, workers: float) -> float:
        """[aggregator] Of the number of clipped signals among this many."""
        return 0.0

    def groups(self, public: Noise) -> Ints:
        """[aggregator] Each worker's group."""
        size = TALLY_SIZE if self.plan.has_waves else LONE_TALLY_SIZE
        affordable = size // sum(map(_size, self.blocks))
        # Only groups that hold a worker take room. Few workers are best kept apart.
        if (self.plan.study.workers or MAX_GROUPS) < MAX_GROUPS:
            affordable = MAX_GROUPS
        return public.groups(int(np.clip(affordable, FEWEST_GROUPS, MAX_GROUPS)))


def _size(block: Block) -> int:
    """The numbers in its sum."""
    if isinstance(block, Gram):
        return block.columns * (block.columns + 1) // 2
    return 1 if isinstance(block, Integer) else block.entries
