"""What the aggregator learns from one plan's signals: each block's sum, and what the uplink did to it."""

from dataclasses import dataclass, field
from typing import Protocol

from fedshot.arrays import Floats, Ints


class GramNoise(Protocol):
    """The error E that an uplink leaves in a Gram block's sum. It has mean zero."""

    @property
    def floor(self) -> Floats:
        """(columns,) a size that E could reach along each axis."""

    @property
    def entry_variance(self) -> float:
        """Of an entry of one worker's part of E, if its AᵀA is the identity."""

    def of_product(self, vector: Floats) -> Floats:
        """The (columns, columns) covariance of E·vector, for a block that may not be sketched."""


@dataclass(frozen=True, kw_only=True)
class Sums:
    """`sums["gradient"]` is that block's sum in each group of workers.

    Groups are fixed by the workers' ids. The differences between them give standard errors for no bits.
    """

    groups: Ints  # (groups,) the numbers of those that hold a worker
    group_sizes: Floats  # (groups,) in workers
    blocks: dict[str, Floats] = field(default_factory=dict)  # (groups, ...) unbiased, unless clipped

    # By block, and over all groups together:
    variances: dict[str, Floats] = field(default_factory=dict)  # that the uplink added to each entry
    gram_noise: dict[str, GramNoise] = field(default_factory=dict)
    clipped: dict[str, float] = field(default_factory=dict)  # workers
    clipped_std_error: float = 0.0  # of those counts, if they are only estimated

    def __getitem__(self, name: str) -> Floats:
        return self.blocks[name]

    def total(self, name: str) -> Floats:
        total: Floats = self.blocks[name].sum(axis=0)
        return total

    @property
    def workers(self) -> float:
        return float(self.group_sizes.sum())
