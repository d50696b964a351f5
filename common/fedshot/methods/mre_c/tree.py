"""Where gradients are measured: the grid of the vote, and the tree of grids in the cube around a vote.

The cube has the vote s at its centre, which is level 0. Each level cuts every cube of the one above into 2^d,
and has a point p at the centre of each.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedshot.arrays import Floats, Ints

ROOT = 1


@dataclass(frozen=True)
class Tree:
    """Votes are points of the paper's grid G, numbered row by row. Their cubes overlap, inside the box.

    A node is a point p of the cube. Its number is a 1 followed by d bits for each level, which say on what
    side of its parent it lies along each axis. So the root is 1, and the parent of p is p >> d.
    """

    d: int
    grid: int  # points of G along each axis
    depth: int  # the paper's t

    @property
    def resolution(self) -> float:
        """The spacing of G, and half the edge of a cube."""
        return 2 / (self.grid + 1)

    @property
    def grid_points(self) -> int:
        return int(self.grid**self.d)

    @property
    def node_bits(self) -> int:
        return self.d * self.depth + 1

    def nearest_grid_point(self, points: Floats) -> Ints:
        steps = np.clip(np.rint((points + 1) / self.resolution) - 1, 0, self.grid - 1).astype(np.int64)
        return np.asarray(np.ravel_multi_index(tuple(steps.T), (self.grid,) * self.d))

    def centres(self, votes: Ints) -> Floats:
        """(k, d) the point s of each vote."""
        return (np.array(np.unravel_index(votes, (self.grid,) * self.d)).T + 1.0) * self.resolution - 1

    def nodes(self, levels: Ints, paths: Ints) -> Ints:
        """The node at each level on the way to a leaf. The low bits of `paths` choose the leaf."""
        first_leaf = 1 << (self.d * self.depth)
        return (paths & (first_leaf - 1) | first_leaf) >> (self.d * (self.depth - levels))

    def parents(self, nodes: Ints) -> Ints:
        """The root's is 0, which is no node."""
        return nodes >> self.d

    def levels(self, nodes: Ints) -> Ints:
        # The exponent of a float is the length of the number in bits.
        return (np.frexp(nodes)[1].astype(np.int64) - 1) // self.d

    def offsets(self, nodes: Ints) -> Floats:
        """(k, d) p − s."""
        return self._offsets.take(nodes, axis=1).T

    @cached_property
    def _offsets(self) -> Floats:
        offsets = np.zeros((self.d, 1 << self.node_bits))
        for level in range(1, self.depth + 1):
            nodes = np.arange(1 << (self.d * level), 2 << (self.d * level))
            sides = 2 * (nodes >> np.arange(self.d)[::-1, None] & 1) - 1
            offsets[:, nodes] = offsets[:, self.parents(nodes)] + sides * self.resolution / 2**level
        return offsets
