"""[aggregator] Between the grid points: the root of a smooth field fitted to the sub-signals.

A quadratic loss is fitted exactly. Any other gets a polynomial, with a narrower bump at the root for each
level of the tree, which follows a kink there. Where that still fits badly, the window closes in on the root,
and the paper's reconstruction bridges the way to it. So the bias vanishes as the fleet grows.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.estimators.base import Uncertainty
from fedshot.estimators.mre_c.basis import Basis
from fedshot.estimators.mre_c.evidence import Evidence, add_by
from fedshot.estimators.mre_c.steps import sum_from_root
from fedshot.estimators.mre_c.tree import Tree

LOWEST_DEGREE, HIGHEST_DEGREE = 4, 7
WIDEST_BUMP = 0.2  # of the window's radius
# How strongly a coefficient is drawn to zero, in sub-signals. It matters only where few nodes bear on it.
POLYNOMIAL_PRIOR, BUMP_PRIOR = 0.01, 20.0
POOR_FIT = 6.0  # standard deviations of the squared residuals
PRIOR_WORKERS = 0.5  # how strongly a candidate's own fit is drawn to the common one
CLEAR_CURVATURE = 3.0  # standard errors


@dataclass(frozen=True)
class Refined:
    point: Floats
    radius: float  # of the window
    bumps: int
    settled: bool  # the point is a minimum inside its window
    flattest: Floats  # (d,) the direction of least curvature
    curved: bool  # that curvature stands clear of its noise
    misfit: float  # how far the squared residuals exceed what noise explains, in standard deviations
    shifts: Floats  # (groups, d) each group's part in the point's error
    bias: Floats  # (d,) a guess at its size

    @property
    def uncertainty(self) -> Uncertainty | None:
        covariance = self.shifts.T @ self.shifts + np.outer(self.bias, self.bias)
        return Uncertainty(covariance, len(self.shifts) - 1, self.shifts) if len(self.shifts) > 1 else None


@dataclass(frozen=True)
class Fit:
    """Weighted least squares on the nodes in a window.

    A node gives its mean Δ where its parent is in the window too. The others, the anchors, give their
    reconstructed gradient, which assumes nothing about the loss on the way there.
    """

    basis: Basis
    used: Ints  # index of each node
    anchors: Ints  # index into `used`
    weights: Floats  # (used,)
    influence: Floats  # (used, d, monomials) of each observation on the coefficients
    residuals: Floats  # (used, d)
    coefficients: Floats  # (monomials,) of the whole fleet
    departures: Floats  # (candidates, monomials) of each candidate's voters from the whole fleet
    point: Floats


def refine(evidence: Evidence, gradients: Floats, tree: Tree, quadratic: bool) -> Refined | None:
    """None where the nodes do not determine even a quadratic."""
    start = tree.centres(evidence.votes[[evidence.voters.argmax()]])[0]
    if quadratic:
        fit = _fit(evidence, gradients, Basis(start, 2.0, 2))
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
        if not (fit := _fit(evidence, gradients, basis, taper=2.0 ** min(depth - 1, 5))):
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


def _fit(evidence: Evidence, gradients: Floats, basis: Basis, taper: float = 0.0) -> Fit | None:
    """`taper` says how fast weights fall with the distance from the centre."""
    nodes = evidence.nodes

    def inside(points: Floats) -> Bools:
        return np.asarray(np.abs(points - basis.centre).max(axis=1) <= basis.radius)

    linked = (nodes.levels > 0) & inside(nodes.points - nodes.steps)
    used = np.flatnonzero(inside(nodes.points) & (linked | ~np.isnan(gradients[:, 0])))
    if not (linked[used].any() and not linked[used].all()):
        return None
    linked = linked[used]
    observed = np.where(linked[:, None], nodes.means[used], gradients[used])
    weights = 1 / np.where(linked, evidence.noise[used], sum_from_root(nodes, evidence.noise)[used])
    weights /= (1 + taper * (((nodes.points[used] - basis.centre) / basis.radius) ** 2).sum(axis=1)) ** 2
    design = basis.gradients(nodes.points[used])
    design[linked] -= basis.gradients((nodes.points - nodes.steps)[used[linked]])

    weighted = design * weights[:, None, None]
    normal = np.tensordot(weighted, design, ([0, 1], [0, 1]))
    low = basis.monomials(2)
    one_signal = weights[linked] @ nodes.steps[used[linked], 0] ** 2 / nodes.counts[used[linked]].sum()
    prior = np.zeros(len(normal))
    prior[low:], prior[basis.monomials(basis.degree) :] = POLYNOMIAL_PRIOR, BUMP_PRIOR
    normal += np.diag(prior * one_signal)
    size = np.sqrt(np.diag(normal)) + 1e-100
    if np.linalg.eigvalsh(normal / np.outer(size, size))[0] < 1e-9:
        return None
    influence = weighted @ np.linalg.inv(normal)
    coefficients = np.tensordot(observed, influence)
    residuals = observed - design @ coefficients
    departures = np.zeros((len(evidence.votes), len(normal)))

    if len(evidence.votes) > 1:
        # Real workers differ, and those who vote alike are not a fair sample of the fleet. So each
        # candidate's voters get a quadratic of their own on top, and these are averaged by head count.
        owners, shares = nodes.candidates[used], evidence.voters / evidence.voters.sum()
        own = add_by(owners, weighted[..., :low].mT @ design[..., :low], len(shares))
        prior = normal[:low, :low] * PRIOR_WORKERS / evidence.voters.sum()
        pull = weighted[..., :low] @ np.linalg.inv(own + prior)[owners]
        departures[:, :low] = add_by(owners, (residuals[..., None] * pull).sum(axis=1), len(shares))
        residuals -= (design @ departures[owners, :, None])[..., 0]
        coefficients += shares @ departures
        departures -= shares @ departures
        pull *= shares[owners, None, None]
        influence[..., :low] += pull - influence @ np.tensordot(design, pull, ([0, 1], [0, 1]))

    anchors, point = np.flatnonzero(~linked), basis.minimise(coefficients)
    return Fit(basis, used, anchors, weights, influence, residuals, coefficients, departures, point)


def _assess(evidence: Evidence, fit: Fit) -> Refined:
    basis, point = fit.basis, fit.point
    curvatures = basis.curvatures(point)
    sizes, axes = np.linalg.eigh(curvatures @ fit.coefficients)
    flattest = axes[:, 0]
    # Each group's part in the error of the gradient at the point, and of the least curvature there.
    functionals = np.vstack([basis.gradients(point[None])[0], flattest @ (flattest @ curvatures)])
    errors, misfit = _group_errors(evidence, fit, functionals)
    errors = (errors - errors.mean(axis=0)) * (len(errors) / max(len(errors) - 1, 1)) ** 0.5
    return Refined(
        point=point,
        radius=basis.radius,
        bumps=len(basis.bumps),
        settled=bool(np.abs(point - basis.centre).max() < 0.999 * basis.radius),
        flattest=flattest,
        curved=bool(sizes[0] > CLEAR_CURVATURE * np.linalg.norm(errors[:, -1])),
        misfit=misfit if len(errors) > 1 else 0.0,
        shifts=errors[:, :-1] @ np.linalg.pinv(curvatures @ fit.coefficients),
        bias=np.zeros_like(point),
    )


def _group_errors(evidence: Evidence, fit: Fit, functionals: Floats) -> tuple[Floats, float]:
    """(groups, functionals), and the misfit. The coefficients are linear in the nodes' means."""
    nodes, ballots, parts = evidence.nodes, evidence.ballots, evidence.parts
    own = fit.influence @ functionals.T
    influence = np.zeros((len(nodes.counts), *own.shape[1:]))
    influence[fit.used[fit.anchors]] = own[fit.anchors]
    for level in range(nodes.levels.max(), 0, -1):  # an anchor carries the noise of all its ancestors
        children = np.flatnonzero((nodes.levels == level) & (nodes.parents >= 0))
        np.add.at(influence, nodes.parents[children], influence[children])
    linked = np.delete(np.arange(len(fit.used)), fit.anchors)
    influence[fit.used[linked]] += own[linked]

    # Noise is measured about the fit where there is one, since a node may hold a single sub-signal.
    expected = nodes.means.copy()
    expected[fit.used[linked]] -= fit.residuals[linked]
    rows = np.flatnonzero(np.asarray(influence.any(axis=(1, 2)))[parts.owners])
    owners, groups = parts.owners[rows], ballots.groups.max() + 1
    noise = (parts.sums[rows] - parts.counts[rows, None] * expected[owners]) / nodes.counts[owners, None]
    errors = add_by(parts.groups[rows], np.einsum("rd,rdf->rf", noise, influence[owners]), groups)
    turnout = ballots.counts[:, None] / evidence.voters.sum()
    errors += add_by(ballots.groups, turnout * (fit.departures @ functionals.T)[ballots.owners], groups)

    variances = np.bincount(owners, (noise**2).sum(axis=1), len(expected))
    explained = fit.weights[linked] * variances[fit.used[linked]]
    excess = fit.weights[linked] * (fit.residuals[linked] ** 2).sum(axis=1) - explained
    # Coarse levels have the least noise, so each level is judged with those above it alone.
    levels = nodes.levels[fit.used[linked]]
    spreads = np.sqrt(2 * np.bincount(levels, explained**2).cumsum()) + 1e-300
    return errors, float((np.bincount(levels, excess).cumsum() / spreads).max())
