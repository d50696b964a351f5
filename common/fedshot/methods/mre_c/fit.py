"""[aggregator] One least-squares fit to the nodes' means, and each group's part in its error."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.methods.mre_c.basis import Basis
from fedshot.methods.mre_c.evidence import Evidence, add_by
from fedshot.methods.mre_c.steps import sum_from_root

# How strongly a coefficient is drawn to zero, in sub-signals. It matters only where few nodes bear on it.
POLYNOMIAL_PRIOR, BUMP_PRIOR = 0.01, 20.0
# Anchors should set the gradient's level and not its slope: they share their noise, and where workers differ
# each candidate's gradient is near zero at its own centre.
ANCHOR_WEIGHT = 1e-3
PRIOR_WORKERS = 0.1  # how strongly a candidate's own fit is drawn to the common one


@dataclass(frozen=True)
class Fit:
    """Weighted least squares on the nodes in a window.

    A node whose parent is in the window too is linked, and gives its mean Δ. The others, the anchors, give
    their reconstructed gradient, which assumes nothing about the loss on the way there.
    """

    basis: Basis
    used: Ints  # index of each node
    linked: Bools  # (used,)
    weights: Floats  # (used,)
    design: Floats  # (used, d, functions)
    influence: Floats  # (used, d, functions) of each observation on the coefficients
    residuals: Floats  # (used, d)
    coefficients: Floats  # (functions,) of the whole fleet
    departures: Floats  # (candidates, functions) of each candidate's voters from the whole fleet
    point: Floats  # the minimiser


def fit_window(evidence: Evidence, gradients: Floats, basis: Basis, taper: float = 0.0) -> Fit | None:
    """None where the nodes do not determine a fit. `taper` says how fast weights fall off the centre."""
    nodes = evidence.nodes
    parents = nodes.points - nodes.steps

    def inside(points: Floats) -> Bools:
        return np.asarray(np.abs(points - basis.centre).max(axis=1) <= basis.radius)

    linked = (nodes.levels > 0) & inside(parents)
    used = np.flatnonzero(inside(nodes.points) & (linked | ~np.isnan(gradients[:, 0])))
    linked = linked[used]
    if linked.all() or not linked.any():
        return None
    observed = np.where(linked[:, None], nodes.means[used], gradients[used])
    weights = 1 / np.where(linked, evidence.noise[used], sum_from_root(nodes, evidence.noise)[used])
    weights /= (1 + taper * (((nodes.points[used] - basis.centre) / basis.radius) ** 2).sum(axis=1)) ** 2
    weights[~linked] *= ANCHOR_WEIGHT
    design = basis.gradients(nodes.points[used])
    _, firsts, siblings = np.unique(evidence.families[used[linked]], return_index=True, return_inverse=True)
    design[linked] -= basis.gradients(parents[used[linked][firsts]])[siblings]

    weighted, owners, own = design * weights[:, None, None], nodes.candidates[used], None
    if len(evidence.votes) > 1:
        own = _own_quadratics(design, weighted, owners, basis.monomials(2), evidence.voters.sum())
    normal = _sum_of_products(weighted, design)
    one_signal = weights[linked] @ nodes.steps[used[linked], 0] ** 2 / nodes.counts[used[linked]].sum()
    prior = np.zeros(len(normal))
    prior[basis.monomials(2) :], prior[basis.monomials(basis.degree) :] = POLYNOMIAL_PRIOR, BUMP_PRIOR
    normal += np.diag(prior * one_signal)
    size = np.sqrt(np.diag(normal)) + 1e-100
    if np.linalg.eigvalsh(normal / np.outer(size, size))[0] < 1e-11:
        return None
    influence = np.tensordot(weighted, np.linalg.inv(normal), 1)
    coefficients = np.tensordot(observed, influence)
    residuals = observed - np.tensordot(design, coefficients, 1)
    departures = np.zeros((len(evidence.votes), len(normal)))

    if own is not None:
        shares, low = evidence.voters / evidence.voters.sum(), own.shape[2]
        departures[:, :low] = add_by(owners, (residuals[..., None] * own).sum(axis=1), len(shares))
        residuals -= (design @ departures[owners, :, None])[..., 0]
        coefficients += shares @ departures
        departures -= shares @ departures
        own *= shares[owners, None, None]
        influence[..., :low] += own - influence @ _sum_of_products(design, own)

    point = basis.minimise(coefficients)
    return Fit(basis, used, linked, weights, design, influence, residuals, coefficients, departures, point)


def _own_quadratics(design: Floats, weighted: Floats, owners: Ints, low: int, workers: float) -> Floats:
    """The influence of each observation on a quadratic that only its own candidate's voters have.

    Real workers differ, and those who vote alike are no fair sample of the fleet. So each candidate departs
    from the common fit, and the departures are averaged by head count. What they explain is taken out of
    `weighted`, in place, so that the common fit does not chase it.
    """
    prior = _sum_of_products(weighted[..., :low], design[..., :low]) * PRIOR_WORKERS / workers
    own = np.empty((*design.shape[:2], low))
    for first, stop in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]):
        part = slice(first, stop)
        products = _sum_of_products(weighted[part, :, :low], design[part])
        own[part] = weighted[part, :, :low] @ np.linalg.pinv(products[:, :low] + prior, hermitian=True)
        weighted[part] -= own[part] @ products
    return own


def group_errors(evidence: Evidence, fit: Fit) -> tuple[Floats, float]:
    """Each group's part in the error of the coefficients, which are linear in the means; and the misfit.

    The misfit is how far the squared residuals exceed what noise explains, in standard deviations.
    """
    from scipy.sparse import csr_array  # workers never get here

    nodes, ballots, parts = evidence.nodes, evidence.ballots, evidence.parts
    linked, (_, d, functions), groups = fit.used[fit.linked], fit.design.shape, ballots.groups.max() + 1
    influence, carries = np.zeros((len(nodes.counts), d, functions)), fit.used[~fit.linked]
    influence[carries] = fit.influence[~fit.linked]
    for level in range(nodes.levels.max(), 0, -1):  # an anchor carries the noise of all its ancestors
        children = carries[nodes.levels[carries] == level]
        np.add.at(influence, nodes.parents[children], influence[children])
        carries = np.union1d(carries, nodes.parents[children])
    influence[linked] += fit.influence[fit.linked]

    # Noise is measured about the fit where there is one, since a node may hold a single sub-signal.
    expected = nodes.means.copy()
    expected[linked] -= fit.residuals[fit.linked]
    noise = (parts.sums - parts.counts[:, None] * expected.take(parts.owners, 0)) / nodes.counts[
        parts.owners, None
    ]
    starts = np.searchsorted(parts.owners, np.arange(len(expected) + 1))
    tables = [csr_array((column, parts.groups, starts), (len(expected), groups)) for column in noise.T]
    errors = np.sum([table.T @ influence[:, axis] for axis, table in enumerate(tables)], axis=0)

    # A residual's variance is that of its node's noise less the fit's error. So one wild signal, which
    # bends the fit at other nodes too, is not taken for a loss of another shape.
    design = fit.design[fit.linked]
    shared = np.stack([(table @ errors)[linked] for table in tables], axis=1)
    explained = np.bincount(parts.owners, np.einsum("rd,rd->r", noise, noise))[linked]
    explained += ((np.tensordot(design, errors.T @ errors, 1) - 2 * shared) * design).sum(axis=(1, 2))
    weights, levels = fit.weights[fit.linked], nodes.levels[linked]
    excess = np.bincount(levels, weights * ((fit.residuals[fit.linked] ** 2).sum(axis=1) - explained))
    spreads = np.sqrt(2 * np.bincount(levels, (weights * explained) ** 2).cumsum()) + 1e-100
    misfit = (excess.cumsum() / spreads).max()  # coarse levels have least noise; the leaves would drown them

    turnout = csr_array((ballots.counts, (ballots.groups, ballots.owners))) / evidence.voters.sum()
    return errors + turnout @ fit.departures, float(misfit)


def _sum_of_products(left: Floats, right: Floats) -> Floats:
    return left.reshape(-1, left.shape[2]).T @ right.reshape(-1, right.shape[2])
