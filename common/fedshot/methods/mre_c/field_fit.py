"""[aggregator] One fit of the refinement: weighted least squares on the nodes of a window.

With f = Σ coefficientⱼ·functionⱼ from `field_basis`, each node p in the window gives one observation:

    a link, whose parent is in the window too:           mean Δ                  ≈  ∇f(p) − ∇f(parent)
    an anchor, which is a tree's root or at the border:  reconstructed gradient  ≈  ∇f(p)

Links give the shape of the gradient field. Anchors give its constant term, and assume nothing of the loss
outside the window.

Real workers differ, and those who vote alike are no fair sample of the fleet. So the voters of each candidate
c have the loss f + departure_c, where the departure is a quadratic of their own: a random effect. With X for
the design, the coefficients β and the departures δ minimise

    Σ weight·‖observation − X·(β + δ_c)‖²  +  βᵀ·prior·β  +  Σ δ_cᵀ·departure prior·δ_c

A weight is one over the observation's variance, times 1/(1 + taper·distance²)², where the distance is from
the window's centre, in radii. An anchor's is then made far smaller (`ANCHOR_WEIGHT`). Both priors are scaled
by the information in the observations, so that each is worth a fixed number of sub-signals or workers.

The whole fleet's loss is then β + Σ share of the votes·δ_c.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.methods.mre_c.evidence import Evidence, add_by
from fedshot.methods.mre_c.field_basis import FieldBasis, FittedLoss
from fedshot.methods.mre_c.steps import sum_from_root
from fedshot.models.newton import Region, minimise
from fedshot.models.quadratic import NEGLIGIBLE, Quadratic

# Tuned on benchmarks/accuracy.py. A prior is the number of sub-signals that it is worth. It draws a
# coefficient to zero, which trades a little bias for less noise, and matters only where few nodes bear on
# that coefficient.
HIGH_DEGREE_PRIOR, BUMP_PRIOR = 0.01, 20.0
# A prior, in workers, that draws a candidate's own quadratic to the common fit.
DEPARTURE_PRIOR = 0.1
# Anchors must set the field's constant term and not its shape. They share their ancestors' noise, and where
# workers differ, each candidate's gradient is near zero at its own centre. Any small weight does this.
ANCHOR_WEIGHT = 1e-3


@dataclass(frozen=True, kw_only=True)
class Observations:
    nodes: Ints  # (count,) index of each
    is_link: Bools
    values: Floats  # (count, d)
    weights: Floats
    design: Floats  # (count, d, functions)


@dataclass(frozen=True, kw_only=True)
class FieldFit:
    basis: FieldBasis
    observations: Observations
    coefficients: Floats  # (functions,) of the whole fleet's loss
    influence: Floats  # (count, d, functions) coefficients = Σ values·influence
    departures: Floats  # (candidates, functions) of each candidate's voters from the whole fleet
    residuals: Floats  # (count, d)
    point: Floats  # the minimiser, within the window and the search box


def fit_window(evidence: Evidence, field: Floats, basis: FieldBasis, taper: float = 0.0) -> FieldFit | None:
    """None where the nodes do not determine a fit. `taper` says how fast weights fall off the centre."""
    observations = _observe(evidence, field, basis, taper)
    if observations is None:
        return None
    design, voters = observations.design, evidence.candidates.voters
    owners, shares = evidence.nodes.cubes[observations.nodes], voters / voters.sum()
    weighted: Floats = design * observations.weights[:, None, None]
    departure_influence = None
    if len(voters) > 1:
        departure_influence, weighted = _set_departures_aside(design, weighted, owners, basis, voters.sum())

    normal = _sum_of_products(weighted, design) + np.diag(_prior(evidence, observations, basis))
    sizes = np.sqrt(np.diag(normal)) + 1e-100
    if np.linalg.eigvalsh(normal / np.outer(sizes, sizes))[0] < NEGLIGIBLE:
        return None
    influence = np.tensordot(weighted, np.linalg.inv(normal), 1)
    common = np.tensordot(observations.values, influence)  # β
    residuals = observations.values - np.tensordot(design, common, 1)

    departures = np.zeros((len(voters), len(common)))  # δ
    if departure_influence is not None:
        # δ_c = Σ residuals·departure influence, over the candidate's own observations.
        up_to_squares = np.s_[..., : basis.functions_up_to(2)]
        parts = (residuals[..., None] * departure_influence).sum(axis=1)
        departures[up_to_squares] = add_by(owners, parts, len(voters))
        residuals -= (design @ departures[owners, :, None])[..., 0]
        # The mean departure is Σ (value − X·β)·on_mean. So a value moves it directly, and again through β.
        on_mean = departure_influence * shares[owners, None, None]
        through_common_fit = influence @ _sum_of_products(design, on_mean)
        influence[up_to_squares] += on_mean - through_common_fit

    mean_departure = shares @ departures
    coefficients = common + mean_departure
    return FieldFit(
        basis=basis,
        observations=observations,
        coefficients=coefficients,
        influence=influence,
        departures=departures - mean_departure,
        residuals=residuals,
        point=_minimiser(basis, coefficients),
    )


def _observe(evidence: Evidence, field: Floats, basis: FieldBasis, taper: float) -> Observations | None:
    """None without both links and anchors."""
    nodes = evidence.nodes
    parent_points = nodes.points - nodes.steps

    def in_window(points: Floats) -> Bools:
        return np.asarray(np.abs(points - basis.centre).max(axis=1) <= basis.radius)

    could_link = (nodes.levels > 0) & in_window(parent_points)
    used = np.flatnonzero(in_window(nodes.points) & (could_link | ~np.isnan(field[:, 0])))
    is_link = could_link[used]
    if is_link.all() or not is_link.any():
        return None

    anchor_variances = sum_from_root(nodes, evidence.variances)[used] / ANCHOR_WEIGHT
    squared_distances = (((nodes.points[used] - basis.centre) / basis.radius) ** 2).sum(axis=1)
    weights = (
        1
        / np.where(is_link, evidence.variances[used], anchor_variances)
        / (1 + taper * squared_distances) ** 2
    )

    design, links = basis.gradients(nodes.points[used]), used[is_link]
    _, eldest, family = np.unique(evidence.siblings[links], return_index=True, return_inverse=True)
    design[is_link] -= basis.gradients(parent_points[links[eldest]])[family]  # once for each parent
    values = np.where(is_link[:, None], nodes.means[used], field[used])
    return Observations(nodes=used, is_link=is_link, values=values, weights=weights, design=design)


def _prior(evidence: Evidence, observations: Observations, basis: FieldBasis) -> Floats:
    """(functions,) the precision of each coefficient's prior. The quadratic part has none."""
    nodes, links = evidence.nodes, observations.nodes[observations.is_link]
    # A link observes a curvature times its step, so its information is its weight times the step squared.
    information = observations.weights[observations.is_link] @ nodes.steps[links, 0] ** 2
    worth = np.zeros(observations.design.shape[2])
    worth[basis.functions_up_to(2) :] = HIGH_DEGREE_PRIOR
    worth[basis.functions_up_to(basis.degree) :] = BUMP_PRIOR
    return np.asarray(worth * information / nodes.counts[links].sum())


def _set_departures_aside(
    design: Floats, weighted: Floats, owners: Ints, basis: FieldBasis, workers: float
) -> tuple[Floats, Floats]:
    """Eliminates the departures from the normal equations (Frisch and Waugh).

    Returns each observation's influence on its candidate's departure, and the weighted design without what
    the departures can explain. Least squares with the latter gives β.
    """
    size = basis.functions_up_to(2)
    prior = _sum_of_products(weighted[..., :size], design[..., :size]) * DEPARTURE_PRIOR / workers
    influence, unexplained = np.empty((*design.shape[:2], size)), weighted.copy()
    for first, stop in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]):
        own = weighted[first:stop, :, :size]
        products = _sum_of_products(own, design[first:stop])
        influence[first:stop] = own @ np.linalg.pinv(products[:, :size] + prior, hermitian=True)
        unexplained[first:stop] -= influence[first:stop] @ products
    return influence, unexplained


def _minimiser(basis: FieldBasis, coefficients: Floats) -> Floats:
    """From the window's centre, in steps too short to jump over the finest detail."""
    region = Region(
        low=np.maximum(basis.centre - basis.radius, -1),
        high=np.minimum(basis.centre + basis.radius, 1),
        longest_step=min([basis.radius / 4, *basis.bump_widths]),
    )
    no_penalty = Quadratic.spherical(len(basis.centre), 0)  # it is in the nodes' means already
    minima = minimise(FittedLoss(basis, coefficients), no_penalty, basis.centre[None], region=region)
    return np.asarray(minima.points[0])


def _sum_of_products(left: Floats, right: Floats) -> Floats:
    """Σ leftᵀ·right over (count, d, ·) observations."""
    return left.reshape(-1, left.shape[2]).T @ right.reshape(-1, right.shape[2])
