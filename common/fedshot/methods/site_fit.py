"""[worker] Where a site expands its loss: its own fit, drawn towards the centre as far as it is unsure.

A small site's own fit is mostly noise, or does not exist, and the pooled answer lies far from it. So each
row's move in eta from the centre is penalised by its square times the row's leverage, much as in Firth's
method. The leverages add up to the number of coefficients, so a large site hardly feels this. And the penalty
is made of the site's own rows, so it does not depend on how wide the study's ranges are.

A move that all rows share is left nearly free, since `remainder` mends that exactly.
"""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.models import Model
from fedshot.models.newton import Derivatives, Function, minimise
from fedshot.models.objective import Objective
from fedshot.models.quadratic import NEGLIGIBLE, Quadratic

TOLERANCE = 1e-6  # any point near a site's own fit serves as well as the fit itself
SHARED_MOVE = 0.02  # its penalty, which only keeps the fit of a site with no events finite
# The penalty's strength where eta is in the response's units. A long tail's rows then rightly move far, and a
# robust loss, whose slope is bounded, could not carry them there against the full penalty.
SLIGHT = 1e-3
FARTHEST_SHARED_MOVE = 2.0  # in eta
OVERDISPERSION = 0.25  # at a site too small to show it, counts are taken to vary by half their mean
MOST_ROWS = 1 << 14  # from which leverages are taken; a site with more hardly needs them


def site_fits(objective: Objective, penalty: Quadratic, centre: Floats, model: Model) -> Floats:
    """(k, d). `penalty` is the plan's, for one row."""
    starts = np.tile(centre, (objective.workers, 1))
    if objective.quadratic:  # it is sent exactly, from wherever
        return minimise(objective, penalty, starts).points
    step = -(-objective.rows // MOST_ROWS) if model.additive else 1
    z = (objective.subset(slice(None, None, step)) if step > 1 else objective).expand(centre).directions
    mean = z.mean(axis=1, keepdims=True)
    centred = z - mean
    inverse = np.linalg.pinv(centred.mT @ centred, NEGLIGIBLE, hermitian=True)
    leverages = (centred @ inverse * centred).sum(axis=2)
    own_moves, shared_move = (centred * leverages[..., None]).mT @ centred, SHARED_MOVE * mean.mT @ mean

    def fit(strengths: Floats, starts: Floats) -> Floats:
        pull = (strengths[:, None, None] * own_moves + shared_move) / objective.rows
        return minimise(_Drawn(objective, centre, pull), penalty, starts, tolerance=TOLERANCE).points

    if model.scaled:
        return fit(np.full(objective.workers, SLIGHT), starts)
    fits = fit(np.ones(objective.workers), starts)
    if model.has_binary_labels:  # which cannot vary more than their curvature says
        return fits
    strengths = np.maximum(_dispersions(objective, fits), 1)
    return fits if (strengths == 1).all() else np.where(strengths[:, None] > 1, fit(strengths, fits), fits)


def near_the_centre(objective: Objective, fits: Floats, centre: Floats, intercept: Floats) -> Floats:
    """The fits, with the move that all of a worker's rows share held to `FARTHEST_SHARED_MOVE`.

    A fleet's workers are added up in groups. One with no events would be lost there, with its curvature.
    """
    moves = (objective.expand(centre).directions.mean(axis=1) * (fits - centre)).sum(axis=1)
    excess = moves - np.clip(moves, -FARTHEST_SHARED_MOVE, FARTHEST_SHARED_MOVE)
    return np.asarray(fits - excess[:, None] * intercept)


def _dispersions(objective: Objective, fits: Floats) -> Floats:
    """(k,). Counts often vary far more than Poisson's, and their curvature then overstates what they show."""
    at_fit = objective.expand(fits)
    curvatures = at_fit.curvatures.mean(axis=1)
    if objective.rows < 2 * objective.d:  # the fit leaves too little of the residuals
        return np.asarray(OVERDISPERSION * curvatures)
    variances = (at_fit.slopes**2).sum(axis=1) / (objective.rows - objective.d)
    return np.asarray(variances / np.maximum(curvatures, 1))


@dataclass(frozen=True)
class _Drawn(Function):
    """Each worker's loss, plus a quadratic of its own around the centre."""

    convex = True

    objective: Objective
    centre: Floats
    curvatures: Floats  # (k, d, d)

    def derivatives(self, points: Floats) -> Derivatives:
        own, moves = self.objective.derivatives(points), points - self.centre
        gradients = (self.curvatures @ moves[..., None])[..., 0]
        value = own.value + (gradients * moves).sum(axis=1) / 2
        # A site with fewer rows than coefficients is flat in some directions, to within rounding.
        rounding = NEGLIGIBLE * np.einsum("kii,jl->kjl", own.curvature, np.eye(len(self.centre)))
        return Derivatives(value, own.gradient + gradients, own.curvature + self.curvatures + rounding)

    def select(self, which: Ints) -> "_Drawn":
        return _Drawn(self.objective.select(which), self.centre, self.curvatures[which])
