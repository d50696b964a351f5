"""[worker] Rows with a value outside the study's ranges or levels, and what their workers do about it.

A site stops, since someone is there to mend the table or the study. A fleet's worker has no one to tell, and
its silence would bias the fit unseen. So it abstains, with a signal that says only that. Under `epsilon` even
that would give something away, so the worker answers, and its signal is clipped like any other.
"""

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.errors import InputError
from fedshot.models.rows import Abstention
from fedshot.protocol.plan import Plan
from fedshot.study.declared import marginal
from fedshot.study.terms import Factor
from fedshot.table.usable import UsableRows


class OutsideRows:
    def __init__(self, usable: UsableRows, plan: Plan) -> None:
        self._usable, self._plan = usable, plan
        self.first_fault: InputError | None = None
        self._outside: Bools = np.zeros(len(usable), bool)
        self.without_level: Bools = np.zeros(len(usable), bool)  # no row of the design matrix describes these

    def check_range(self, factor: Factor, values: Floats) -> None:
        low, high = marginal(self._plan.study, factor)[:2]
        if values.min() < low or values.max() > high:
            outside = (values < low) | (values > high)
            row = outside.argmax()
            limits = f"outside the study's range of {low:.12g} to {high:.12g}"
            problem = f"{factor.variable} is {values[row]:.12g}, {limits}"
            self._add(outside, self._usable.error(factor.column, row, problem))

    def check_levels(self, column: str, levels: tuple[str, ...], codes: Ints) -> None:
        if codes.min() < 0:
            self.without_level |= codes < 0
            self._add(codes < 0, self._usable.unknown_level(column, levels, codes))

    def abstentions(self, order: Ints | slice, starts: Ints) -> Ints | None:
        """For each worker. `order` puts the rows in the workers' order, and `starts` has each one's first."""
        if self.first_fault is None:
            return None
        is_outside = np.logical_or.reduceat(self._outside[order], starts)
        # If most of a table's workers are outside, it is the wrong table or in other units.
        if self._plan.study.has_sites or is_outside.sum() > max(len(starts) / 2, 1):
            raise self.first_fault
        return np.asarray(is_outside * Abstention.OUTSIDE)

    def _add(self, outside: Bools, fault: InputError) -> None:
        self._outside |= outside
        self.first_fault = self.first_fault or fault
