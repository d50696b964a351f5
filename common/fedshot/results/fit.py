"""A result for use in Python, with the names that statsmodels gives things."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.protocol.plan import Plan
from fedshot.protocol.reading import linear_predictor
from fedshot.results.result import Result
from fedshot.results.spreadsheet import write_csv
from fedshot.results.summary import summarise
from fedshot.table import Source

if TYPE_CHECKING:
    import pandas as pd


class UnreliableWarning(UserWarning):
    """Numbers were taken from a result whose verdict is unreliable."""


class PlainText(str):
    """Text that a prompt or a notebook shows as it is, without quotation marks."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class Fit:
    """The result of a rehearsal, or of a served study. Only `predict` needs the plan."""

    result: Result
    plan: Plan | None = None
    compare: Callable[[], Result] | None = field(default=None, compare=False)  # adds the pooled fit
    dropped: int = 0  # rows with missing values
    note: str = ""  # about those rows

    @property
    def reliable(self) -> bool:
        return self.result.reliable

    @cached_property
    def compared(self) -> Result:
        """The result, with the pooled fit if this was a rehearsal. That fit is made on first use."""
        return self.compare() if self.compare else self.result

    @property
    def params(self) -> "pd.Series":
        self._warn()
        return self._series(self.result.estimate)

    @property
    def bse(self) -> "pd.Series":
        """Standard errors; NaN where the result has none."""
        self._warn()
        return self._series(self.result.std_error)

    @property
    def pooled(self) -> "pd.Series":
        """The coefficients of the fit on all rows in one place; NaN for a served study."""
        return self._series(self.compared.pooled)

    def conf_int(self, alpha: float = 0.05) -> "pd.DataFrame":
        """The lower and upper ends, in columns 0 and 1."""
        import pandas as pd
        from scipy.special import stdtrit

        if not 0 < alpha < 1:
            raise InputError(f"alpha must be between 0 and 1, and is {alpha}")
        self._warn()
        estimate = self._series(self.result.estimate)
        half_width = stdtrit(self.result.freedom or np.nan, 1 - alpha / 2) * self._series(
            self.result.std_error
        )
        return pd.DataFrame({0: estimate - half_width, 1: estimate + half_width})

    def predict(self, data: Source, *, linear: bool = False) -> Floats:
        """The expected response for each row, or its linear predictor. NaN where a value is missing."""
        if self.plan is None or not self.result.estimate:
            raise InputError("predict needs an estimate and the study's plan, as in Fit(result, plan)")
        self._warn()
        coefficients = np.array([self.result.estimate[name] for name in self.plan.names])
        eta = linear_predictor(data, self.plan, coefficients)
        return eta if linear else self.plan.model.mean(eta / self.plan.unit) * self.plan.unit

    def summary(self) -> PlainText:
        return PlainText(summarise(self.compared, self.note))

    def report(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        from fedshot.results.report import write_report

        write_report(self.compared, path, self.note)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write the coefficients, each with the verdict beside it."""
        result = self.compared
        header = ["term", "estimate", "std_error", "low", "high", "pooled", "reliable"]
        errors, ends, pooled = result.std_error or {}, result.interval or {}, result.pooled or {}
        rows = (
            [name, value, errors.get(name), *ends.get(name, (None, None)), pooled.get(name), result.reliable]
            for name, value in result.estimate.items()
        )
        write_csv(path, header, rows)

    def __repr__(self) -> str:
        return summarise(self.result, self.note)

    def _repr_html_(self) -> str:
        from fedshot.results.report import notebook_view

        return notebook_view(self.compared, self.note)

    def _series(self, values: Mapping[str, float] | None) -> "pd.Series":
        import pandas as pd

        return pd.Series(values or dict.fromkeys(self.result.estimate, np.nan), dtype=float)

    def _warn(self) -> None:
        if not self.reliable:
            causes = "; ".join(finding.message for finding in self.result.findings if finding.fatal)
            warnings.warn(f"this result is unreliable: {causes}", UnreliableWarning, stacklevel=3)
