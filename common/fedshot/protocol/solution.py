"""What every method returns. It is all that the verdict needs, and says nothing of how it was found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from msgspec import Struct

from fedshot.arrays import Floats
from fedshot.models.quadratic import invert


class Finding(Struct, frozen=True):
    """One reason to doubt the result, or with `fatal` false, something to know about it."""

    kind: str  # such as "too-few-signals", "collinear" or "edge-of-box"
    message: str
    fatal: bool = True


@dataclass(frozen=True)
class GroupScores:
    """Each group's part of the gradient at the point. Their scatter shows sampling error and noise alike."""

    values: Floats  # (groups, d)
    curvatures: Floats | None = None  # (groups, d, d) each group's part of the curvature, if it is known

    @property
    def covariance(self) -> Floats:
        groups = len(self.values)
        return self.values.T @ self.values * groups / max(groups - 1, 1)


@dataclass(frozen=True)
class RowScores:
    """Σ score·scoreᵀ over single rows, as sites report it. It shows sampling error, and not added noise."""

    covariance: Floats  # (d, d)


@dataclass(frozen=True, kw_only=True)
class Clipping:
    share: float = 0.0  # of workers whose signal did not fit its range
    std_error: float = 0.0  # of that share, if it is only estimated
    expected: bool = False  # the range was made narrow on purpose, so honest workers can pass it

    @property
    def certain_share(self) -> float:
        return self.share - 3 * self.std_error


@dataclass(frozen=True, kw_only=True)
class Solution:
    """All in φ. Curvatures, scores and noise are those of the penalised loss, summed over `rows` rows."""

    point: Floats  # (d,) always finite
    converged: bool = True
    confined: bool = False  # to the search box

    rows: float  # as the signals weigh them
    counted_rows: int | None = None  # where the signals count them
    dropped_rows: int | None = None  # for missing values, where the signals count those
    curvature: Floats  # (d, d) at the point
    curvature_floor: float = 0.0  # an eigenvalue up to this may be noise alone
    curvature_as_measured: Floats | None = None  # (d, d) at the workers' own centres, if that is another
    scores: GroupScores | RowScores | None  # None if the signals determine no curvature at all

    # (d, d) the covariance that the method adds to the gradient, or None if that is not known.
    added_noise: Floats | None
    # (d, d) the mean square of an error in the point that was measured, and that the scores do not show.
    extra_covariance: Floats | float = 0.0
    # (d, d) the square of a bound on the error in the gradient, from standing in for the workers' losses.
    approximation: Floats | float = 0.0
    # (d, d) how far the curvature may be overstated, because it was measured away from the point.
    curvature_error: Floats | float = 0.0
    clipping: Clipping = Clipping()

    caveats: Sequence[Finding] = ()  # where an assumption of the method itself has failed
    details: dict[str, Any] = field(default_factory=dict)  # plain JSON values, in the table's units
    wave_weights: Mapping[int, float] = field(default_factory=dict)  # by plan; 1 where none is given

    @cached_property
    def inverse_curvature(self) -> Floats:
        return invert(self.curvature, self.curvature_floor)
