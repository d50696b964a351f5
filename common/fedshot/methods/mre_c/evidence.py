"""[aggregator] MRE-C's tally: how sub-signals are added up at each node, and how the sums are read back.

A cell of the tally is a vote and a node of that vote's tree. No node has the number 0, so that cell is the
ballot box: it counts the voters.
"""

from dataclasses import dataclass

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.methods.mre_c.steps import Candidates, Nodes, eliminate_redundant
from fedshot.methods.mre_c.sub_signals import SubSignals
from fedshot.methods.mre_c.tree import Tree
from fedshot.protocol.noise import Noise
from fedshot.protocol.tally import FixedPoint, Tally, fraction_bits, to_integers
from fedshot.protocol.uplink import FEWEST_GROUPS, Received

BALLOT_BOX = 0
# Each leaf has a sum for each group, so a larger tree gets fewer groups, to hold the tally to this many rows.
MOST_GROUPS, LEAF_ROWS = 256, 1 << 16


@dataclass(frozen=True, kw_only=True)
class ByGroup:
    """A sparse table of what each group of workers added to each node, or to each ballot box."""

    groups: Ints  # numbered from 0 among those that have a worker
    owners: Ints  # index of the node or the candidate; rising
    counts: Floats


@dataclass(frozen=True, kw_only=True)
class Evidence:
    candidates: Candidates
    nodes: Nodes
    variances: Floats  # (nodes,) of each node's mean Δ, up to one factor for all
    siblings: Ints  # (nodes,) equal for the children of one parent
    clipped: float  # workers

    # For standard errors:
    ballots: ByGroup
    at_nodes: ByGroup
    deltas: Floats  # (rows of `at_nodes`, d) sums of Δ


def tally_sub_signals(sub_signals: SubSignals, received: Received, public: Noise) -> Tally:
    """Each worker adds a row for each of its sub-signals, and a last one for its vote."""
    tree, workers = sub_signals.tree, len(public)
    nodes = np.array([*sub_signals.nodes(received.values, public), np.full(workers, BALLOT_BOX)])
    kept, bits = eliminate_redundant(nodes), fraction_bits(received.largest)

    deltas, clipped = np.zeros((tree.d, *nodes.shape), np.int64), np.zeros(nodes.shape, np.int64)
    for slot, name in enumerate(sub_signals.delta_names):
        np.multiply(to_integers(received.values[name], bits).T, kept[slot], out=deltas[:, slot])
    clipped[-1] = to_integers(received.clipped, bits)
    tables = {
        "count": FixedPoint.whole(kept.ravel().astype(np.int64)),
        "delta": FixedPoint(low=deltas.reshape(tree.d, -1).T, fraction_bits=bits),
        "clipped": FixedPoint(low=clipped.reshape(-1, 1), fraction_bits=bits),
    }
    groups = public.groups(int(np.clip(LEAF_ROWS >> (tree.d * tree.depth), FEWEST_GROUPS, MOST_GROUPS)))
    cells = _cells(tree, received.values["vote"], nodes)
    return Tally.of(workers, np.tile(groups, len(nodes)), tables, cells.ravel())


def read_evidence(sub_signals: SubSignals, tally: Tally) -> Evidence:
    tree, penalty = sub_signals.tree, sub_signals.plan.penalty
    is_ballot = _node_numbers(tree, tally.cells) == BALLOT_BOX
    ballot_cells, ballots = _by_group(tally, is_ballot)
    cells, parts = _by_group(tally, ~is_ballot)
    candidates = Candidates(
        points=tree.centres(_votes(tree, ballot_cells)),
        voters=add_by(ballots.owners, ballots.counts, len(ballot_cells)),
    )

    votes, numbers = _votes(tree, cells), _node_numbers(tree, cells)
    levels, points = tree.levels(numbers), tree.centres(votes) + tree.offsets(numbers)
    steps = tree.offsets(numbers) - tree.offsets(tree.parents(numbers))
    parent_cells = _cells(tree, votes, tree.parents(numbers))
    parents = np.searchsorted(cells, parent_cells)

    # Workers divided Δ by its level's scale, and left out the ridge penalty's part of it.
    of_penalty = np.where(levels[:, None] > 0, steps @ penalty.curvature, penalty.gradient(points))
    scales = sub_signals.scales[levels]
    deltas = tally["delta"].compress(~is_ballot, axis=0) * scales[parts.owners, None]
    deltas += parts.counts[:, None] * of_penalty.take(parts.owners, axis=0)
    counts = add_by(parts.owners, parts.counts, len(cells))

    nodes = Nodes(
        cubes=np.searchsorted(_votes(tree, ballot_cells), votes),
        levels=levels,
        parents=np.where(cells[parents] == parent_cells, parents, -1),
        points=points,
        steps=steps,
        counts=counts,
        means=add_by(parts.owners, deltas, len(cells)) / counts[:, None],
    )
    return Evidence(
        candidates=candidates,
        nodes=nodes,
        variances=scales**2 / counts,
        siblings=parent_cells,
        clipped=float(tally["clipped"].sum()),
        ballots=ballots,
        at_nodes=parts,
        deltas=deltas,
    )


def add_by(index: Ints, values: Floats, size: int) -> Floats:
    """(size, ...) the sum of the values that have each index."""
    columns = values.reshape(len(values), -1).T
    sums = np.array([np.bincount(index, column, size) for column in columns], np.float64)
    return sums.T.reshape(size, *values.shape[1:])


def _by_group(tally: Tally, rows: Bools) -> tuple[Ints, ByGroup]:
    """The distinct cells of these rows, and the rows' counts."""
    cells, groups = tally.cells[rows], tally.groups
    is_first = np.diff(cells, prepend=-1) > 0
    renumbered = np.cumsum(np.bincount(groups) > 0) - 1
    table = ByGroup(
        groups=renumbered[groups[rows]], owners=np.cumsum(is_first) - 1, counts=tally["count"][:, 0][rows]
    )
    return cells[is_first], table


def _cells(tree: Tree, votes: Ints, nodes: Ints) -> Ints:
    return (votes << tree.node_bits) | nodes


def _votes(tree: Tree, cells: Ints) -> Ints:
    return cells >> tree.node_bits


def _node_numbers(tree: Tree, cells: Ints) -> Ints:
    return cells & ((1 << tree.node_bits) - 1)
