"""[aggregator] The paper's steps: the vote, redundancy elimination, reconstruction and the answer."""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Bools, Floats, Ints


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """The grid points that got a vote, in the order of their numbers."""

    points: Floats  # (candidates, d) s
    voters: Floats


@dataclass(frozen=True, kw_only=True)
class Nodes:
    """The nodes that received a sub-signal, in every candidate's cube, by candidate and then by level."""

    cubes: Ints  # whose cube each is in, as an index into `Candidates`
    levels: Ints
    parents: Ints  # index into these arrays; -1 at level 0, and where the parent received nothing
    points: Floats  # (nodes, d) p
    steps: Floats  # (nodes, d) p less its parent
    counts: Floats  # the paper's N_p
    means: Floats  # (nodes, d) of Δ


def vote(candidates: Candidates) -> int:
    """s*, as an index: the candidate with the most voters. A tie goes to the lowest-numbered point."""
    return int(candidates.voters.argmax())


def eliminate_redundant(nodes: Ints) -> Bools:
    """Which of the (sub-signals, workers) survive: of a worker's sub-signals at one p, only the first.

    A second would be the same number again, and the mean at p would count that worker twice.
    """
    kept = np.ones(nodes.shape, bool)
    for slot in range(1, len(nodes)):
        kept[slot] = (nodes[:slot] != nodes[slot]).all(axis=0)
    return kept


def reconstruct(nodes: Nodes) -> Floats:
    """(nodes, d) the gradient field: at s the mean Δ, and below it the parent's gradient plus the mean Δ.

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


def smallest_gradient(candidates: Candidates, nodes: Nodes, field: Floats, winner: int) -> Floats:
    """The paper's answer: of the finest level in the winner's cube, the point whose gradient is smallest."""
    levels = filled_levels(nodes, field, winner)
    if not levels:
        return np.asarray(candidates.points[winner])
    finest = levels[-1]
    return np.asarray(nodes.points[finest[np.linalg.norm(field[finest], axis=1).argmin()]])


def filled_levels(nodes: Nodes, field: Floats, candidate: int) -> list[Ints]:
    """The nodes of one cube that have a gradient, level by level, down to the last that is half filled."""
    known, d = (nodes.cubes == candidate) & ~np.isnan(field[:, 0]), field.shape[1]
    levels = []
    for level in range(nodes.levels.max() + 1):
        found = np.flatnonzero(known & (nodes.levels == level))
        if len(found) < 2 ** (d * level) / 2:
            break
        levels.append(found)
    return levels
