"""[aggregator] How uncertain a fitted field is, and whether it fits.

The coefficients are linear in the nodes' means, and each mean is a sum over groups of workers. So each group
has its own part in the coefficients' error, and groups are independent. The scatter of those parts gives
standard errors that are clustered by worker, and that include rounding. A group's part also has its chance
effect on the shares of the vote, which weight the candidates' departures.

The window and the bumps are taken as given, though the same signals chose them. `refine` carries these errors
on to the estimate.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedshot.arrays import Floats
from fedshot.methods.mre_c.evidence import Evidence
from fedshot.methods.mre_c.field_fit import FieldFit
from fedshot.methods.mre_c.steps import Nodes

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class FieldErrors(NamedTuple):
    by_group: Floats  # (groups, functions) each group's part in the error of the coefficients
    misfit: float  # how far the squared residuals exceed what noise explains, in standard deviations


def field_errors(evidence: Evidence, fit: FieldFit) -> FieldErrors:
    from scipy.sparse import csr_array  # workers never get here

    ballots, parts, voters = evidence.ballots, evidence.at_nodes, evidence.candidates.voters
    shape = (len(evidence.nodes.counts), ballots.groups.max() + 1)
    starts = np.searchsorted(parts.owners, np.arange(shape[0] + 1))
    # For each axis, (nodes, groups): each group's part in the error of each node's mean.
    noise = [csr_array((column, parts.groups, starts), shape) for column in _noise(evidence, fit).T]
    influence = _influence_of_means(evidence.nodes, fit)
    errors = np.sum([table.T @ influence[:, axis] for axis, table in enumerate(noise)], axis=0)
    misfit = _misfit(evidence.nodes, fit, noise, errors) if len(errors) > 1 else 0.0

    # The share of the fleet that votes for each candidate is random too. Each vote adds its candidate's
    # departure to the fleet's mean.
    votes = csr_array((ballots.counts, (ballots.groups, ballots.owners)))  # (groups, candidates)
    errors += votes / voters.sum() @ fit.departures
    # Residuals are too small by what was fitted to them: a quadratic for each candidate after the first.
    # With very many candidates their prior limits that loss, here taken as half the workers.
    fitted = (len(voters) - 1) * fit.basis.functions_up_to(2)
    shortfall = voters.sum() / max(voters.sum() - fitted, voters.sum() / 2)
    return FieldErrors((errors - errors.mean(axis=0)) * shortfall**0.5, misfit)


def _noise(evidence: Evidence, fit: FieldFit) -> Floats:
    """For each group at each node. It is measured about the fit where there is one, since a node may hold a
    single sub-signal.
    """
    nodes, parts, is_link = evidence.nodes, evidence.at_nodes, fit.observations.is_link
    expected = nodes.means.copy()
    expected[fit.observations.nodes[is_link]] -= fit.residuals[is_link]
    deviations = evidence.deltas - parts.counts[:, None] * expected.take(parts.owners, axis=0)
    return np.asarray(deviations / nodes.counts[parts.owners, None])


def _influence_of_means(nodes: Nodes, fit: FieldFit) -> Floats:
    """(nodes, d, functions). A link observes its own mean, and an anchor those of all its ancestors too."""
    used, is_link = fit.observations.nodes, fit.observations.is_link
    influence, reached = np.zeros((len(nodes.counts), *fit.influence.shape[1:])), used[~is_link]
    influence[reached] = fit.influence[~is_link]
    for level in range(nodes.levels.max(), 0, -1):
        children = reached[nodes.levels[reached] == level]
        np.add.at(influence, nodes.parents[children], influence[children])
        reached = np.union1d(reached, nodes.parents[children])
    influence[used[is_link]] += fit.influence[is_link]
    return influence


def _misfit(nodes: Nodes, fit: FieldFit, noise: list["csr_array"], errors: Floats) -> float:
    """A chi-squared test on the links' residuals, as a z-score.

    The d entries of a residual come from the same workers, so they count as one degree of freedom.
    """
    is_link = fit.observations.is_link
    links, design, weights = (
        fit.observations.nodes[is_link],
        fit.observations.design[is_link],
        fit.observations.weights[is_link],
    )

    # A residual is its node's noise less the fit's error there, which gives its variance three parts. So one
    # wild signal, which bends the fit at other nodes too, is not taken for a loss of another shape.
    of_noise = np.sum([table.power(2).sum(axis=1) for table in noise], axis=0)[links]
    of_fit = (np.tensordot(design, errors.T @ errors, 1) * design).sum(axis=(1, 2))
    shared = (np.stack([(table @ errors)[links] for table in noise], axis=1) * design).sum(axis=(1, 2))
    variances = of_noise + of_fit - 2 * shared

    # The test goes down to each level in turn, since the leaves' noise would drown the coarse levels.
    levels, squares = nodes.levels[links], (fit.residuals[is_link] ** 2).sum(axis=1)
    excess = np.bincount(levels, weights * (squares - variances)).cumsum()
    spreads = np.sqrt(2 * np.bincount(levels, (weights * variances) ** 2).cumsum())
    return float((excess / (spreads + 1e-100)).max())
