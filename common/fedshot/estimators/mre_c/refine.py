"""[aggregator] Between the grid points: the root of a smooth field fitted to the sub-signals.

A quadratic loss is fitted exactly. Any other gets a polynomial, with a narrower bump at the root for each
level of the tree, which follows a kink there. Where that still fits badly, the window closes in on the root,
and the paper's reconstruction bridges the way to it. So the bias vanishes as the fleet grows.
"""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.estimators.base import Uncertainty
from fedshot.estimators.mre_c.basis import Basis
from fedshot.estimators.mre_c.evidence import Evidence, add_by
from fedshot.estimators.mre_c.steps import sum_from_root
from fedshot.estimators.mre_c.tree import Tree

DEGREE = 4
WIDEST_BUMP = 0.2  # of the window's radius
# How strongly a coefficient is drawn to zero, in sub-signals. It matters only where few nodes bear on it.
POLYNOMIAL_PRIOR, BUMP_PRIOR = 0.01, 5.0
TAPER = 8.0  # of the weights, with the squared distance from the root
POOR_FIT = 4.0  # standard deviations of the squared residuals
PRIOR_WORKERS = 0.5  # how strongly a candidate's own fit is drawn to the common one
CLEAR_CURVATURE = 4.0  # standard errors


@dataclass(frozen=True)
class Refined:
    point: Floats
    radius: float  # of the window
    bumps: int
    settled: bool  # the point is a minimum inside its window
    flattest: Floats  # (d,) the direction of least curvature
    curved: bool  # that curvature stands clear of its noise
    misfit: float  # how far the squared residuals exceed what noise explains, in standard deviations
    uncertainty: Uncertainty | None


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
        return _assess(evidence, fit, fit.point) if fit else None

    leaf, radius, best = 2 * tree.resolution / 2**tree.depth, 2 * tree.resolution, None
    while True:
        refined = _close_in(evidence, gradients, best.point if best else start, radius, leaf)
        if best and not (refined and refined.curved and refined.settled):
            return best
        if refined is None or refined.misfit < POOR_FIT or radius <= 2 * leaf:
            return refined
        best, radius = refined, radius / 2


def _close_in(
    evidence: Evidence, gradients: Floats, point: Floats, radius: float, leaf: float
) -> Refined | None:
    """Add bumps one by one, each at the root so far, down to the size of a leaf."""
    widths = [WIDEST_BUMP * radius / 2**j for j in range(int(np.log2(radius / leaf)) - 1)]
    fits = []
    for count in [0, *range(len(widths) + 1)]:
        fit = _fit(evidence, gradients, Basis(point, radius, DEGREE, tuple(widths[:count])))
        if fit is None:
            break
        fits.append(fit)
        point = fit.point
    refined = None
    while fits and not (refined and refined.curved):  # the finest bumps may have too few signals
        fit = fits.pop()
        refined = _assess(evidence, fit, fits[-1].point if fits else fit.point)
    return refined


def _fit(evidence: Evidence, gradients: Floats, basis: Basis) -> Fit | None:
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
    if basis.degree > 2:
        weights /= (1 + TAPER * (((nodes.points[used] - basis.centre) / basis.radius) ** 2).sum(axis=1)) ** 2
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


def _assess(evidence: Evidence, fit: Fit, coarser: Floats) -> Refined:
    """`coarser` is the root without the last bump. At a kink, about as much bias remains as it removed."""
    basis, point = fit.basis, fit.point
    curvatures = basis.curvatures(point)
    sizes, axes = np.linalg.eigh(curvatures @ fit.coefficients)
    flattest = axes[:, 0]
    # Each group's part in the error of the gradient at the point, and of the least curvature there.
    functionals = np.vstack([basis.gradients(point[None])[0], flattest @ (flattest @ curvatures)])
    errors, misfit = _group_errors(evidence, fit, functionals)
    groups = len(errors)
    uncertainty, curved = None, bool(sizes[0] > 0)
    if groups > 1:
        errors = (errors - errors.mean(axis=0)) * (groups / (groups - 1)) ** 0.5
        curved = bool(sizes[0] > CLEAR_CURVATURE * np.linalg.norm(errors[:, -1]))
        shifts = errors[:, :-1] @ np.linalg.pinv(curvatures @ fit.coefficients)
        uncertainty = Uncertainty(
            shifts.T @ shifts + np.outer(point - coarser, point - coarser), groups - 1, shifts
        )
    settled = bool(np.abs(point - basis.centre).max() < 0.999 * basis.radius)
    return Refined(point, basis.radius, len(basis.bumps), settled, flattest, curved, misfit, uncertainty)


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
    excess = fit.weights[linked] @ (fit.residuals[linked] ** 2).sum(axis=1) - explained.sum()
    return errors, float(excess / (np.sqrt(2 * explained @ explained) + 1e-300))
