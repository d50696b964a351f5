"""[aggregator] The paper's three steps: the vote, redundancy elimination and reconstruction."""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Nodes:
    """The nodes that received a sub-signal, in every candidate's cube, by candidate and then by level."""

    candidates: Ints  # index into the votes cast
    levels: Ints
    parents: Ints  # index into these arrays; -1 at level 0, and where the parent received nothing
    points: Floats  # (nodes, d) p
    steps: Floats  # (nodes, d) p minus its parent
    counts: Floats  # the paper's N_p
    means: Floats  # (nodes, d) of Δ


def vote(votes: Ints, voters: Floats) -> int:
    """s*: the grid point with the most voters. A tie goes to the lowest-numbered point."""
    return int(votes[voters == voters.max()].min())


def eliminate_redundant(nodes: Ints) -> Bools:
    """Which of the (sub-signals, workers) survive: of a worker's sub-signals at one p, only the first."""
    kept = np.ones(nodes.shape, bool)
    for slot in range(1, len(nodes)):
        kept[slot] = (nodes[:slot] != nodes[slot]).all(axis=0)
    return kept


def reconstruct(nodes: Nodes) -> Floats:
    """The gradient at each node: at s the mean Δ, and below it the parent's gradient plus the mean Δ.

    A missing mean is not a zero, so the gradient is NaN under a node that received nothing.
    """
    return sum_from_root(nodes, nodes.means)


def sum_from_root(nodes: Nodes, values: Floats) -> Floats:
    sums = values.copy()
    sums[(nodes.levels > 0) & (nodes.parents < 0)] = np.nan
    for level in range(1, nodes.levels.max() + 1):
        children = np.flatnonzero((nodes.levels == level) & (nodes.parents >= 0))
        sums[children] += sums[nodes.parents[children]]
    return sums


def filled_levels(nodes: Nodes, gradients: Floats, candidate: int) -> list[Ints]:
    """The nodes of one cube that have a gradient, level by level, down to the last that is half filled."""
    known = (nodes.candidates == candidate) & ~np.isnan(gradients[:, 0])
    levels: list[Ints] = []
    while 2 * len(found := np.flatnonzero(known & (nodes.levels == len(levels)))) >= 2 ** (
        gradients.shape[1] * len(levels)
    ):
        levels.append(found)
    return levels


def smallest_gradient(nodes: Nodes, gradients: Floats, finest: Ints) -> Floats:
    """The paper's answer: the point of the finest level whose gradient has the smallest norm."""
    return np.asarray(nodes.points[finest[np.linalg.norm(gradients[finest], axis=1).argmin()]])
