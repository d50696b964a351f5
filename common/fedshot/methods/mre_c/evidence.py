"""[aggregator] MRE-C's tally: how sub-signals are added up, and how the sums are read back."""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.methods.mre_c.steps import Nodes
from fedshot.methods.mre_c.tree import Tree
from fedshot.models.objective import Quadratic
from fedshot.protocol.tally import Tally

# A cell is a vote followed by a node, and its columns are a count and the sum of Δ over its level's scale.
# No node has the number 0: that cell counts the voters, and then those among them who clipped a Δ.
BALLOT = 0
FRACTION_BITS = 20


def cells(tree: Tree, votes: Ints, nodes: Ints | int) -> Ints:
    return votes << tree.node_bits | nodes


def group_count(tree: Tree) -> int:
    """Fewer groups for a larger tree, since each node has a sum for each group."""
    return min(256, max(64, 1 << 16 >> tree.d * tree.depth))


@dataclass(frozen=True)
class Groups:
    """A sparse table of what each group of workers added to each node, or to each candidate."""

    groups: Ints
    owners: Ints  # index of the node or candidate
    counts: Floats
    sums: Floats


@dataclass(frozen=True)
class Evidence:
    votes: Ints  # (candidates,) ascending
    voters: Floats  # (candidates,)
    nodes: Nodes
    noise: Floats  # (nodes,) the variance of each mean, up to one factor
    families: Ints  # (nodes,) equal for the children of one parent
    ballots: Groups
    parts: Groups

    @classmethod
    def read(cls, tally: Tally, tree: Tree, scales: Floats, penalty: Quadratic) -> "Evidence":
        sums, all_cells = tally.sums, tally.cells
        groups = (np.cumsum(np.bincount(tally.groups) > 0) - 1)[tally.groups]

        def table(rows: Ints) -> tuple[Ints, Groups]:
            first = np.diff(all_cells[rows], prepend=-1) > 0
            part = Groups(
                groups[rows], np.cumsum(first) - 1, sums[rows, 0], sums[rows, 1:] / 2**FRACTION_BITS
            )
            return all_cells[rows][first], part

        node_mask = (1 << tree.node_bits) - 1
        ballot_cells, ballots = table(np.flatnonzero(all_cells & node_mask == BALLOT))
        node_cells, parts = table(np.flatnonzero(all_cells & node_mask != BALLOT))
        votes, own_votes, numbers = (
            ballot_cells >> tree.node_bits,
            node_cells >> tree.node_bits,
            node_cells & node_mask,
        )
        levels = tree.levels(numbers)
        points = tree.centres(own_votes) + tree.offsets(numbers)
        steps = tree.offsets(numbers) - tree.offsets(numbers >> tree.d)
        known = np.where(levels[:, None] > 0, steps @ penalty.curvature, penalty.gradient(points))
        parts.sums[:] *= scales[levels][parts.owners, None]
        parts.sums[:] += parts.counts[:, None] * known.take(parts.owners, axis=0)

        parent_cells = cells(tree, own_votes, numbers >> tree.d)
        parents = np.searchsorted(node_cells, parent_cells)
        counts = np.bincount(parts.owners, parts.counts).astype(np.float64)
        nodes = Nodes(
            candidates=np.searchsorted(votes, own_votes),
            levels=levels,
            parents=np.where(node_cells[parents] == parent_cells, parents, -1),
            points=points,
            steps=steps,
            counts=counts,
            means=add_by(parts.owners, parts.sums, len(counts)) / counts[:, None],
        )
        voters = np.bincount(ballots.owners, ballots.counts).astype(np.float64)
        return cls(votes, voters, nodes, scales[levels] ** 2 / counts, parent_cells, ballots, parts)

    @property
    def clipped(self) -> float:
        return float(self.ballots.sums[:, 0].sum() / self.voters.sum())


def add_by(index: Ints, values: Floats, size: int) -> Floats:
    """(size, ...) the sum of the values that have each index."""
    columns = values.reshape(len(values), -1).T
    sums = np.array([np.bincount(index, column, size) for column in columns], np.float64)
    return sums.T.reshape(size, *values.shape[1:])
