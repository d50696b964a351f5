"""What a model declares: its columns, its parameters, its mean, its labels and the shape of its loss.

Methods read these facts and call the `Objective`. They never see a family's name. A model whose loss is a sum
over rows subclasses `Loss`, which writes the objective for it. One whose rows interact, as they do in a
partial likelihood, subclasses `Model` and brings an objective of its own.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedshot.arrays import Floats
from fedshot.models.objective import Objective
from fedshot.models.rows import Batch


@dataclass(frozen=True)
class Model(ABC):
    """A convex loss that depends on the coefficients through each row's linear predictor, `eta`."""

    # Where the loss changes shape, in units of the response's spread. A model that has such a point gives
    # a default here, and the study's `threshold` replaces it.
    threshold: float | None = None

    # The columns that it reads beside the design matrix. These are the keys of `Batch.columns`.
    roles: ClassVar[tuple[str, ...]] = ("response", "offset")
    # Whether the loss is a sum over rows, so that a worker's rows may be split up or pooled with another's.
    additive: ClassVar[bool] = False
    # Whether eta is in the response's units, as under an identity link. Both are then divided by the
    # response's spread, and the size of the residuals is unknown. Otherwise it follows from the mean.
    scaled: ClassVar[bool] = False
    # Half the width of the default search box, in standardised coefficients.
    radius: ClassVar[float] = 2.0

    # The shape of one row's loss, as a function of eta. The defaults assume nothing.
    quadratic: ClassVar[bool] = False
    canonical: ClassVar[bool] = False  # True if the slope is mean(eta) − label, as under a canonical link
    smooth: ClassVar[bool] = True  # False where the curvature jumps
    largest_slope: ClassVar[float | None] = None  # in size
    largest_curvature: ClassVar[float | None] = None

    @abstractmethod
    def objective(self, batch: Batch) -> Objective:
        """The loss of each worker of a batch, whose rows are standardised.

        Then eta is `batch.x`·φ + `batch.columns["offset"]`. That offset is there even if the study has none.
        """

    @abstractmethod
    def mean(self, eta: Floats) -> Floats:
        """The expected response, which is the inverse of `link`."""

    def rows_at(self, eta: Floats, y: Floats) -> Objective:
        """(k, n) made-up rows with these labels, and one coefficient that adds to this eta."""
        return self.objective(Batch(np.ones((*eta.shape, 1)), {"response": y, "offset": eta}))

    def link(self, mean: float) -> float:
        """The eta that best fits labels with this mean."""
        return mean

    @abstractmethod
    def typical_curvature(self, mean: float) -> float:
        """The second derivative in eta of a row that is fitted well, if labels have this mean."""

    def bend_length(self, residual_spread: float) -> float:
        """The move in eta over which the curvature of the expected loss changes markedly."""
        return 1.0

    def third_derivative_ratio(self, curvature: float) -> float:
        """Its usual size over the second's, at this mean curvature, with eta in units of `bend_length`."""
        return 0.0 if self.quadratic else 1.0

    def parameters(self, terms: list[str]) -> list[str]:
        """The names of the coefficients, one for each column of the design matrix."""
        return terms

    def bad_labels(self, y: Floats) -> str | None:
        """What labels must be, if some of these are not; otherwise None."""
        return None

    @property
    def has_binary_labels(self) -> bool:
        return self.bad_labels(np.array([0.0, 1.0])) is None and self.bad_labels(np.array([2.0])) is not None
