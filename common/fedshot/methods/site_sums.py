"""[aggregator] The sum of the polynomials that `local` describes, its minimum, and how far to trust that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fedshot.arrays import Floats
from fedshot.methods.polynomials import Monomials, Polynomial
from fedshot.methods.remainder import Remainder, RowMoments
from fedshot.methods.truncation import moved_in_columns, truncation_bias
from fedshot.models.newton import Derivatives, minimise
from fedshot.models.quadratic import NEGLIGIBLE, Quadratic, at_least, invert, relative_spectrum
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import intercept_direction

# An outlier's move. The cubic that stands for exp t is zero at t = -1.6, so out there the fit comes to rest
# even if the loss falls for ever. Further still, the polynomials say nothing.
FARTHEST_MOVE, GIVEN_UP = 1.5, 2.5
LEVERS = 6.0  # times a row's leverage: how far it can raise a standard error by crossing a kink
CROSSING_MOVE = 0.03  # of a typical row, in bend lengths, from which a lever may well have crossed
MOST_STEPS = 50
LONGEST_STEP = 1.0  # as a root mean square in eta
SHORTEST_STEP = 1e-3  # in the standard errors that the curvature implies


class Outlier(NamedTuple):
    """The rows that have moved furthest from the others of their site, such as those of one level."""

    direction: Floats  # (d,)
    move: float  # in eta


@dataclass(frozen=True, kw_only=True)
class SummedLoss:
    """At one point, without the penalty."""

    gradients: Floats  # (groups, d)
    curvatures: Floats  # (groups, d, d)
    curvature_as_measured: Floats | None = None  # (d, d) at the own fits
    meat: Callable[[], Floats]  # gives (d, d) Σ score·scoreᵀ, if that was sent
    curvature_error: Floats | float = 0.0  # (d, d) how far the curvature may be overstated
    error: Floats | float = 0.0  # (d, d) the mean square of what the polynomials miss of the summed gradient
    uneven_moves: Floats | None = None  # (d, d) see `RowMoments`; only where the polynomials were mended

    @cached_property
    def outlier(self) -> Outlier | None:
        if self.uneven_moves is None or self.curvature_as_measured is None:
            return None
        squares, directions = relative_spectrum(self.uneven_moves, self.curvature_as_measured)
        return Outlier(directions[:, -1], float(max(squares[-1], 0)) ** 0.5) if len(squares) else None

    def error_of_counts(self, meat: Floats) -> Floats | float:
        """A few large counts can carry the meat. If they moved by t more than the rest, so may it."""
        if self.uneven_moves is None or self.curvature_as_measured is None:
            return 0.0
        error = self.uneven_moves @ invert(self.curvature_as_measured) @ meat
        return at_least((error + error.T) / 2, 0)


class SiteSums:
    def __init__(
        self, plan: Plan, monomials: Mapping[str, Monomials], polynomials: Mapping[str, Floats], rows: Floats
    ) -> None:
        """Each polynomial has (groups, monomials) coefficients in φ, and `rows` is (groups,)."""
        self.plan, self.monomials, self.polynomials, self.rows = plan, monomials, polynomials, rows
        self.intercept = intercept_direction(plan)
        self.is_mended = "distance" in monomials and plan.model.canonical and any(plan.formula.is_intercept)

    def minimum(self, penalty: Quadratic, start: Floats) -> tuple[Floats, bool]:
        """Of the summed loss plus a penalty, and whether it has one. Rounding can take that away."""
        if not self.is_mended or self.plan.model.quadratic:
            return self._minimum_of(self.polynomials["loss"], self.monomials["loss"], penalty, start)

        # The remainder is fitted afresh at each point, so the steps have no one function to search along.
        # They start from the point that is nearest to all own fits, and are kept short instead.
        monomials, squares = self.monomials["distance"], self.polynomials["distance"]
        for _ in range(monomials.degree - 2):
            squares = monomials.along(squares, self.intercept)
        point, _ = self._minimum_of(squares, monomials, penalty, start)
        for _ in range(MOST_STEPS):
            here = self.at(point)
            if here.outlier and here.outlier.move > GIVEN_UP:
                return point, True  # the result will say why
            curvature = at_least(here.curvatures.sum(axis=0), 0) + penalty.curvature
            step = invert(curvature) @ (here.gradients.sum(axis=0) + penalty.gradient(point))
            length = max(float(step @ curvature @ step), 0) ** 0.5
            in_eta = length / _along(self.intercept, curvature) ** 0.5
            point = point - step / max(1, in_eta / LONGEST_STEP)
            if length < SHORTEST_STEP or in_eta < NEGLIGIBLE:
                return point, True
        return point, False

    def at(self, point: Floats) -> SummedLoss:
        loss = self._at(point, "loss")
        as_sent = SummedLoss(
            gradients=loss.gradient,
            curvatures=loss.curvature,
            meat=lambda: self._at(point, "meat").curvature.sum(axis=0),
        )
        if "distance" not in self.monomials:  # all is exact
            return as_sent
        moments = RowMoments(self.plan, self.monomials["distance"], self.polynomials["distance"], point)
        curvatures = moments.total(0, 0, order=2)
        as_sent = replace(as_sent, curvature_as_measured=curvatures.sum(axis=0))
        if not self.is_mended:
            return self._with_first_term_left_out(as_sent, moments)
        remainder, slopes = (
            Remainder(self.plan, moments, self.monomials["loss"].degree),
            loss.gradient @ self.intercept,
        )
        # A quadratic's moments do not show which rows have moved. Those of a rare level often move the most.
        hidden: Floats | float = 0.0
        if moments.degree == 2 and not self.plan.model.quadratic:
            hidden = moved_in_columns(self.plan, curvatures, moments.total(1, 0, order=1))
        return replace(
            as_sent,
            gradients=loss.gradient + remainder.gradient,
            curvatures=loss.curvature + remainder.curvature,
            meat=lambda: at_least(
                remainder.meat(self.monomials["meat"], self.polynomials["meat"], slopes), 0
            ),
            curvature_error=remainder.curvature_error,
            error=remainder.error + hidden,
            uneven_moves=moments.uneven_moves() if moments.degree == 4 else None,
        )

    def _with_first_term_left_out(self, as_sent: SummedLoss, moments: RowMoments) -> SummedLoss:
        """Where the remainder depends on the labels, only its size is known: see `truncation`.

        Each group's move counts by its rows, and not by its curvature, which vanishes at a site with no
        events.
        """
        rows, curvature = self.rows.sum(), as_sent.curvatures.sum(axis=0)
        row_curvature = _along(self.intercept, curvature) / rows
        mean_square_move = max(float(self.rows @ moments.mean(2)) / rows, 1e-100)
        moved = mean_square_move * curvature  # Σ w·t²·z·zᵀ
        if moments.degree == 4:  # it then shows which columns' rows have moved
            per_row = row_curvature * self.rows / moments.weights
            moved = at_least(np.tensordot(per_row, moments.total(2, 0, order=2), 1), 0)

        meat = as_sent.meat() if "meat" in self.monomials else as_sent.gradients.T @ as_sent.gradients
        slope_variance = _along(self.intercept, meat) / rows
        bias = truncation_bias(
            self.plan,
            degree=self.monomials["loss"].degree,
            rows=rows,
            mean_square_move=mean_square_move,
            row_curvature=row_curvature,
            slope_variance=slope_variance,
        )
        error = bias**2 * slope_variance / row_curvature * moved / mean_square_move
        if "meat" in self.monomials and self.monomials["meat"].degree == 2:
            # It holds the slopes at the own fits. At the answer, each has gained up to its curvature times t.
            gained = (self.plan.model.largest_curvature or row_curvature) * moved
            meat, error = (meat + gained, error) if self.plan.model.quadratic else (meat, error + gained)

        # A row that crosses a kink takes all its curvature away, and its score is then at its largest.
        lost: Floats | float = 0.0
        if not self.plan.model.smooth and moments.degree == 4:
            move = mean_square_move**0.5 / self.plan.model.bend_length(
                (slope_variance / row_curvature) ** 0.5
            )
            lost = LEVERS * min(move / CROSSING_MOVE, 1) * moments.by_leverage(curvature)
        return replace(as_sent, meat=lambda: meat, error=error, curvature_error=lost)

    def _at(self, point: Floats, name: str) -> Derivatives:
        return self.monomials[name].derivatives(self.polynomials[name], point)

    def _minimum_of(
        self, by_group: Floats, monomials: Monomials, penalty: Quadratic, start: Floats
    ) -> tuple[Floats, bool]:
        rows = self.rows.sum()
        mean = Polynomial(monomials, by_group.sum(axis=0) / rows)
        [point], [converged] = minimise(mean, penalty * (1 / rows), start[None])
        return point, bool(converged)


def _along(direction: Floats, matrix: Floats) -> float:
    return max(float(direction @ matrix @ direction), 1e-100)
