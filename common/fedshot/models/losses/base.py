"""The interface of a loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from fedshot.arrays import Floats


@dataclass(frozen=True)
class Loss(ABC):
    """A convex function of one row's linear predictor `eta`, given its label `y`."""

    threshold: float = 1.345  # for losses that have one, in units of the response's spread

    quadratic: ClassVar[bool] = False
    smooth: ClassVar[bool] = True  # False where the curvature jumps
    # The largest slope in size, if labels and eta bound it.
    steepest: ClassVar[float | None] = None
    # True where eta is in the response's units, so that both may be divided by the response's spread.
    scaled: ClassVar[bool] = False
    # Half the width of the default search box, in standardised units.
    radius: ClassVar[float] = 2.0

    @abstractmethod
    def value(self, eta: Floats, y: Floats) -> Floats: ...

    @abstractmethod
    def slope(self, eta: Floats, y: Floats) -> Floats:
        """The first derivative in eta."""

    @abstractmethod
    def curvature(self, eta: Floats, y: Floats) -> Floats:
        """The second derivative in eta."""

    def safe_curvature(self, eta: Floats, y: Floats) -> Floats:
        """A curvature with which a long Newton step does not overshoot."""
        return self.curvature(eta, y)

    def bad_labels(self, y: Floats) -> str | None:
        """What labels must be, if some of these are not; otherwise None."""
        return None

    def link(self, mean: float) -> float:
        """The eta that best fits labels with this mean."""
        return mean
