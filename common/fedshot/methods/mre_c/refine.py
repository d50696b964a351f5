"""[aggregator] Our addition to the paper: the zero of a smooth gradient field, fitted to the nodes' means.

The paper answers with the grid point whose reconstructed gradient is smallest. That uses only the sub-signals
on the path to one leaf, and can be no finer than the grid. A fitted field uses them all, and can be zero
anywhere.

A quadratic loss has a linear gradient, so one fit is exact. For any other loss:

1. Fit a polynomial loss over a window: a box around s*, twice as wide as its cube. Nodes near the middle
   count most. After this fit and every later one, the window moves to the minimum that it found.
2. Fit the polynomial again there. Then add a Gaussian bump and fit again; then one of half the width, and so
   on, one for each level of the tree below level 1. A polynomial alone would smooth a kink away, and stay
   biased however large the fleet.
3. Keep the finest fit whose curvature stands clear of its noise. If none does, keep the first, and the
   verdict will call the result unreliable.
4. If that still misses the means by more than their noise, halve the window and go back to 1. The new fit is
   kept only if it is clearly curved too, and its minimum lies inside its window.

A larger fleet has a deeper tree, and so finer bumps and smaller windows. That should shrink the bias as well
as the noise. We have no proof of it; benchmarks/accuracy.py measures the rate.

`field_fit` makes each fit. Its standard errors take three steps:

- `field_errors` gives each group's part in the error of the fitted coefficients.
- `_assess` turns those into parts of the gradient at the minimum (the delta method). They are the scores of
  the usual sandwich, in `fedshot.inference.uncertainty`.
- `_remaining_bias` guesses the bias that is left, and `MreC.solve` adds its square to the covariance.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedshot.arrays import Floats
from fedshot.methods.mre_c.evidence import Evidence
from fedshot.methods.mre_c.field_basis import FieldBasis
from fedshot.methods.mre_c.field_errors import field_errors
from fedshot.methods.mre_c.field_fit import FieldFit, fit_window
from fedshot.methods.mre_c.tree import Tree

# Tuned on benchmarks/accuracy.py. Each trades bias for noise: a higher degree, a narrower first bump or a
# steeper taper follows the loss near its minimum more closely, from fewer sub-signals.
LOWEST_DEGREE, HIGHEST_DEGREE = 4, 7  # between these, one more than the tree's depth in the window
WIDEST_BUMP = 0.2  # of the window's radius
STEEPEST_TAPER = 32.0  # how fast weights fall off the middle (see `field_fit`); it doubles with each level

POOR_FIT = 8.0  # standard deviations; far out, since squared residuals have heavy tails
CLEAR_CURVATURE = 3.0  # standard errors


@dataclass(frozen=True, kw_only=True)
class Refined:
    """A fit, at its minimum. The curvature and the scores are those of the mean loss."""

    basis: FieldBasis
    point: Floats
    curvature: Floats  # (d, d)
    curvature_floor: float  # what noise could give in the flattest direction
    scores: Floats  # (groups, d) each group's part in the error of the gradient
    misfit: float
    bias: Floats  # (d,) a guess at what is left

    @property
    def inside_window(self) -> bool:
        return bool(np.abs(self.point - self.basis.centre).max() < 0.999 * self.basis.radius)

    @property
    def is_curved(self) -> bool:
        return bool(np.linalg.eigvalsh(self.curvature)[0] > self.curvature_floor)

    @property
    def errors(self) -> Floats:
        """(groups, d) each group's part in the error of the point."""
        return self.scores @ np.linalg.pinv(self.curvature)

    @property
    def is_mostly_bias(self) -> bool:
        return bool(self.bias @ self.bias > (self.errors**2).sum())


def refine(evidence: Evidence, field: Floats, tree: Tree, winner: int, *, quadratic: bool) -> Refined | None:
    """None where the nodes do not determine even the first fit."""
    centre = evidence.candidates.points[winner]
    if quadratic:
        whole_box = FieldBasis(centre=centre, radius=2.0, degree=2)
        fit = fit_window(evidence, field, whole_box)
        return _assess(evidence, fit) if fit else None

    radius = 2 * tree.resolution  # the winner's cube and its neighbours
    best = _finest_fit(evidence, field, centre, radius, tree.depth)
    for depth in range(tree.depth - 1, 1, -1):  # half the window is one level less deep, and a fit needs two
        if best is None or best.misfit < POOR_FIT:
            break
        closer = _finest_fit(evidence, field, best.point, best.basis.radius / 2, depth)
        if closer is None or not (closer.is_curved and closer.inside_window):
            break
        best = closer
    return best


def _finest_fit(
    evidence: Evidence, field: Floats, centre: Floats, radius: float, depth: int
) -> Refined | None:
    """Steps 1 to 3, in a window whose nodes go so many levels below its coarsest."""
    degree = min(max(depth + 1, LOWEST_DEGREE), HIGHEST_DEGREE)
    widths = tuple(WIDEST_BUMP * radius / 2**level for level in range(depth - 1))
    taper = min(2.0 ** (depth - 1), STEEPEST_TAPER)

    fits: list[FieldFit] = []
    only_to_centre, polynomial, with_bumps = 0, 0, range(1, len(widths) + 1)
    for bumps in only_to_centre, polynomial, *with_bumps:
        basis = FieldBasis(centre=centre, radius=radius, degree=degree, bump_widths=widths[:bumps])
        fit = fit_window(evidence, field, basis, taper)
        if fit is None:
            break
        fits.append(fit)
        centre = fit.point

    # From the finest back to the first. A fit is not clearly curved if its last bump had too few sub-signals.
    finer = None
    for fit in reversed(fits):
        assessed = _assess(evidence, fit)
        if finer and finer.is_curved:
            return replace(finer, bias=_remaining_bias(finer, assessed))
        finer = assessed
    return finer


def _remaining_bias(fine: Refined, coarse: Refined) -> Floats:
    """At a kink each bump halves the bias, so as much remains as the last removed: its move, less noise."""
    move, noise = fine.point - coarse.point, ((fine.errors - coarse.errors) ** 2).sum()
    return np.asarray(move * max(0, 1 - noise / (move @ move + 1e-300)) ** 0.5)


def _assess(evidence: Evidence, fit: FieldFit) -> Refined:
    errors = field_errors(evidence, fit)
    each = fit.basis.derivatives(np.eye(len(fit.coefficients)), fit.point)  # of each function
    curvature = np.tensordot(fit.coefficients, each.curvature, 1)
    flattest = np.linalg.eigh(curvature).eigenvectors[:, 0]
    curvature_error = np.linalg.norm(errors.by_group @ (each.curvature @ flattest @ flattest))
    return Refined(
        basis=fit.basis,
        point=fit.point,
        curvature=curvature,
        curvature_floor=CLEAR_CURVATURE * float(curvature_error),
        scores=errors.by_group @ each.gradient,
        misfit=errors.misfit,
        bias=np.zeros_like(fit.point),
    )
