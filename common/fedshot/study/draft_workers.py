"""[analyst] What a table shows of a study's workers: all of them, a sample, or a single site."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedshot.arrays import Ints
from fedshot.study import Study
from fedshot.table.usable import UsableRows


@dataclass(frozen=True)
class SeenWorkers:
    given: Study  # the analyst's own keys
    rows: Ints  # of each worker in the table

    @classmethod
    def find(cls, usable: UsableRows, given: Study) -> "SeenWorkers":
        if given.worker_column is not None:
            counts = usable.labels(given.worker_column).counts()
            return cls(given, counts[counts > 0])
        if _is_one_workers_table(given, len(usable)):
            return cls(given, np.array([len(usable)]))
        return cls(given, np.ones(len(usable), np.int64))

    @property
    def others_may_differ(self) -> bool:
        """A sample of a fleet stands for the rest. One worker does not, and nor do a few sites."""
        some_unseen = len(self.rows) < (self.given.workers or 0)
        return some_unseen and (self.given.has_sites or len(self.rows) == 1)

    def keys(self) -> dict[str, Any]:
        mean_rows = min(round(float(self.rows.mean()), 2), self.given.max_rows or math.inf)
        keys = {"workers": self.given.workers or len(self.rows), "mean_rows": mean_rows}
        if not self.others_may_differ:
            keys["max_rows"] = max(int(self.rows.max()), math.ceil(self.given.mean_rows))
        return keys

    def notes(self) -> list[str]:
        """What the draft has assumed, where the table does not hold the workers that are expected."""
        if self.others_may_differ:
            return [
                f"the table is taken to hold {len(self.rows)} of the {self.given.workers:,} workers: "
                "check the study's ranges and `mean_rows`, and add any levels that only the others have"
            ]
        if len(self.rows) < (self.given.workers or 0) and self.keys()["max_rows"] == 1 != self.given.max_rows:
            return ["each row is taken for a worker: if workers have more, set `mean_rows` and `max_rows`"]
        return []


def _is_one_workers_table(given: Study, rows: int) -> bool:
    """Without a worker column, the alternative is that each row is a worker."""
    if given.workers is None or given.max_rows == 1:
        return False
    too_many_for_a_sample = given.mean_rows == 1 and rows > given.workers
    return given.has_sites or given.sites is not None or too_many_for_a_sample
