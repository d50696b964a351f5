"""[aggregator] Between the grid points: the root of a smooth field fitted to the sub-signals.

A quadratic loss is fitted exactly. Any other gets a polynomial, with a narrower bump at the root for each
level of the tree, which follows a kink there. Where that still fits badly, the window closes in on the root,
and the paper's reconstruction bridges the way to it. So the bias vanishes as the fleet grows.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedshot.arrays import Floats
from fedshot.methods.mre_c.basis import Basis
from fedshot.methods.mre_c.evidence import Evidence
from fedshot.methods.mre_c.fit import Fit, fit_window, group_errors
from fedshot.methods.mre_c.tree import Tree
from fedshot.protocol.estimator import Uncertainty

LOWEST_DEGREE, HIGHEST_DEGREE = 4, 7
WIDEST_BUMP = 0.2  # of the window's radius
POOR_FIT = 8.0  # standard deviations of the squared residuals
CLEAR_CURVATURE = 3.0  # standard errors


@dataclass(frozen=True)
class Refined:
    point: Floats
    radius: float  # of the window
    bumps: int
    settled: bool  # the point is a minimum inside its window
    curvature: Floats  # (d, d) at the point
    flattest: Floats  # (d,) the direction of least curvature
    curved: bool  # that curvature stands clear of its noise
    misfit: float  # how far the squared residuals exceed what noise explains, in standard deviations
    shifts: Floats  # (groups, d) each group's part in the point's error
    bias: Floats  # (d,) a guess at its size

    @property
    def uncertainty(self) -> Uncertainty | None:
        if len(self.shifts) < 2:
            return None
        noise, bias = self.shifts.T @ self.shifts, np.outer(self.bias, self.bias)
        return Uncertainty(
            noise + bias, len(self.shifts) - 1, self.shifts, bool(bias.trace() > noise.trace())
        )


def refine(evidence: Evidence, gradients: Floats, tree: Tree, quadratic: bool) -> Refined | None:
    """None where the nodes do not determine even a quadratic."""
    start = tree.centres(evidence.votes[[evidence.voters.argmax()]])[0]
    if quadratic:
        fit = fit_window(evidence, gradients, Basis(start, 2.0, 2))
        return _assess(evidence, fit) if fit else None

    radius, best = 2 * tree.resolution, None
    for depth in range(tree.depth, 0, -1):  # each smaller window holds one level less
        refined = _close_in(evidence, gradients, best.point if best else start, radius, depth)
        if best and not (refined and refined.curved and refined.settled):
            break
        best, radius = refined, radius / 2
        if best is None or best.misfit < POOR_FIT or depth <= 2:
            break
    return best


def _close_in(
    evidence: Evidence, gradients: Floats, point: Floats, radius: float, depth: int
) -> Refined | None:
    """Add bumps one by one, each at the root so far, down to the size of a leaf."""
    widths = [WIDEST_BUMP * radius / 2**j for j in range(depth - 1)]
    degree = min(max(depth + 1, LOWEST_DEGREE), HIGHEST_DEGREE)
    fits = []
    for count in [0, *range(len(widths) + 1)]:  # the first fit only finds the window's centre
        basis = Basis(point, radius, degree, tuple(widths[:count]))
        if not (fit := fit_window(evidence, gradients, basis, taper=2.0 ** min(depth - 1, 5))):
            break
        fits.append(fit)
        point = fit.point
    finest = None
    for fit in reversed(fits):
        refined = _assess(evidence, fit)
        if finest and finest.curved:
            return _with_bias(finest, refined)
        finest = refined  # a narrower bump had too few signals, if there was one
    return finest


def _with_bias(fine: Refined, coarse: Refined) -> Refined:
    """At a kink, about as much bias remains as the last bump removed: its move, less the noise in it."""
    move, noise = fine.point - coarse.point, ((fine.shifts - coarse.shifts) ** 2).sum()
    return replace(fine, bias=move * max(0, 1 - noise / (move @ move + 1e-300)) ** 0.5)


def _assess(evidence: Evidence, fit: Fit) -> Refined:
    basis, point = fit.basis, fit.point
    curvatures = basis.curvatures(point)
    curvature = curvatures @ fit.coefficients
    sizes, axes = np.linalg.eigh(curvature)
    flattest = axes[:, 0]
    # Each group's part in the error of the gradient at the point, and of the least curvature there.
    functionals = np.vstack([basis.gradients(point[None])[0], flattest @ (flattest @ curvatures)])
    errors, misfit = group_errors(evidence, fit)
    # Residuals are too small by what was fitted to them: the mean, and each further candidate's quadratic.
    workers, fitted = evidence.voters.sum(), (len(evidence.votes) - 1) * basis.monomials(2)
    shortfall = len(errors) / max(len(errors) - 1, 1) * workers / max(workers - fitted, workers / 2)
    errors = (errors - errors.mean(axis=0)) @ functionals.T * shortfall**0.5
    return Refined(
        point=point,
        radius=basis.radius,
        bumps=len(basis.bumps),
        settled=bool(np.abs(point - basis.centre).max() < 0.999 * basis.radius),
        curvature=curvature,
        flattest=flattest,
        curved=bool(sizes[0] > CLEAR_CURVATURE * np.linalg.norm(errors[:, -1])),
        misfit=misfit if len(errors) > 1 else 0.0,
        shifts=errors[:, :-1] @ np.linalg.pinv(curvature),
        bias=np.zeros_like(point),
    )
