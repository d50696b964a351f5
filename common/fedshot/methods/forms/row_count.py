"""A worker's number of rows, as one field inside its budget."""

from dataclasses import dataclass

import numpy as np

from fedshot import limits
from fedshot.arrays import Floats, Ints
from fedshot.errors import InputError
from fedshot.models.objective import Objectives
from fedshot.study import Study

GROWTH = 4  # a worker may hold this many times the declared `max_rows`


@dataclass(frozen=True)
class RowCount:
    """The field holds n − 1, so no signal can claim no rows, or many more than the study declares."""

    size: int  # the most rows; 1 takes no bits
    mean_rows: float
    needed: bool = True

    @classmethod
    def of(cls, study: Study) -> "RowCount":
        return cls(GROWTH * study.most_rows if study.max_rows else limits.MAX_ROWS, study.mean_rows)

    @classmethod
    def for_ridge(cls, study: Study) -> "RowCount":
        """For methods that need the count only to weigh the penalty against the summed loss."""
        if study.ridge and study.max_rows != 1:
            return cls.of(study)
        return cls(1, study.mean_rows, needed=bool(study.ridge))

    @property
    def bits(self) -> int:
        return (self.size - 1).bit_length()

    def encode(self, objectives: Objectives) -> Ints:
        if self.needed and objectives.n > self.size:
            raise InputError(
                f"this worker has {objectives.n} rows, and the study's `max_rows` allows {self.size}"
            )
        return np.full(len(objectives.y), objectives.n - 1 if self.needed else 0)

    def decode(self, codes: Ints) -> Floats:
        """In units of the study's `mean_rows`."""
        return (codes + 1) / self.mean_rows if self.needed else np.ones(len(codes))
