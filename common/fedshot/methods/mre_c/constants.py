"""[analyst] MRE-C's constants, from m workers, n rows each, d coefficients and B bits.

The paper's own give a tree of one node at any real size. The practical ones keep its rates, and replace its
logarithms by numbers that were tuned on benchmarks/accuracy.py. docs/mre-c.md sets the two side by side.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.methods.mre_c.tree import Tree
from fedshot.methods.own_fits import typical_fit
from fedshot.protocol.blocks import Magnitude
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import stand_ins
from fedshot.study import Positive

# Limits, which bound the tally whatever the size of the fleet.
MAX_D, MAX_SUB_SIGNALS, MAX_VOTE_BITS = 6, 64, 24
MAX_LEAF_BITS = 12  # d·depth
QUADRATIC_LEAF_BITS = 8  # the refinement fits such a loss exactly, so a finer tree would only cost time

# The grid's spacing, in standard deviations of a worker's own fit. A finer grid gives smaller cubes, and so
# less noise in Δ, but more workers whose cube misses the answer.
VOTE_SPREADS = 3
# A deeper tree has less bias at a kink, and more noise everywhere. A leaf needs so many sub-signals, and rows
# behind them, and must be wider than so many times the pooled fit's error, 1/√(m·n) of the cube.
LEAF_SUB_SIGNALS, LEAF_ROWS, LEAF_ERRORS = 3, 50, 80**0.5
MOST_USEFUL_ROWS = 64  # of a worker; beyond them a vote shrinks the cube, and the error with it
# Of lone sub-signals, the share at the root. Those set the field's constant term, and the rest its shape.
ROOT_SHARE = 0.4
DECAY = 0.6  # of the chance of each further level, where m is unknown

EXPONENT_BITS, ENTRY_BITS = 4, 3  # that a Δ should have; its sampling noise outweighs any finer rounding
# The smallest and largest Δ, in typical sizes, when the budget leaves 1, 2, 3 or 4 bits to say its size. A
# wider range clips less and rounds more coarsely.
DELTA_RANGES = [(6, 6), (1.5, 24), (0.5, 128), (0.25, 4096)]
PRIVATE_CUTOFF = 6.0
HEAVIEST = 1024  # workers, beside the mean one, for whom the range makes room


class Settings(Struct, frozen=True, kw_only=True):
    grid: Annotated[int, Meta(ge=1, le=1 << MAX_VOTE_BITS)]  # points along each axis
    sub_signals: Annotated[int, Meta(ge=1, le=MAX_SUB_SIGNALS)]
    chances: Annotated[list[Annotated[float, Meta(gt=0, le=1)]], Meta(min_length=1)]  # of each level
    scales: list[Positive]  # Δ is divided by its level's

    def tree(self, d: int) -> Tree:
        """Raises ValueError unless the settings suit d coefficients."""
        tree = Tree(d=d, grid=self.grid, depth=len(self.chances) - 1)
        if d > MAX_D or d * tree.depth > MAX_LEAF_BITS or tree.grid_points > 1 << MAX_VOTE_BITS:
            raise ValueError("the grids of mre-c are too large")
        if len(self.scales) != len(self.chances) or not math.isclose(sum(self.chances), 1):
            raise ValueError("mre-c needs a scale for each level, and chances that add up to 1")
        return tree


class Shape(NamedTuple):
    grid: int
    sub_signals: int
    level_weights: Floats  # in proportion to the chances


def default_bits(draft: Plan) -> int:
    """The paper's d·log₂(mn), and room for two sub-signals at least."""
    study, d = draft.study, draft.d
    two = _bits(_practical_grid(draft) ** d) + _bits_for(draft, sub_signals=2, depth=MAX_LEAF_BITS // d)
    return max(two, math.ceil(d * math.log2((study.workers or 1) * study.mean_rows)))


def choose_settings(draft: Plan) -> Settings:
    if draft.d > MAX_D:
        raise InputError(
            f"mre-c takes at most {MAX_D} coefficients, since its tree grows as 2^d, "
            f'and the model has {draft.d}; use method = "waves" or "surrogate"'
        )
    if draft.study.epsilon is not None:
        shape = _private(draft)
    else:
        shape = _paper(draft) if draft.study.constants == "paper" else _practical(draft)
    return Settings(
        grid=shape.grid,
        sub_signals=shape.sub_signals,
        chances=(shape.level_weights / shape.level_weights.sum()).tolist(),
        scales=_scales(draft, Tree(d=draft.d, grid=shape.grid, depth=len(shape.level_weights) - 1)),
    )


def delta_magnitude(draft: Plan, settings: Settings) -> Magnitude:
    tree, heaviest = settings.tree(draft.d), draft.study.most_rows / draft.study.mean_rows
    delta_bits = (draft.bits - _bits(tree.grid_points)) // settings.sub_signals - _level_bits(tree.depth)
    size_bits = int(np.clip(delta_bits - 2 * draft.d, 1, EXPONENT_BITS))  # left after two for each entry
    smallest, largest = DELTA_RANGES[size_bits - 1]
    largest *= min(max(heaviest, 1), HEAVIEST) ** (size_bits / EXPONENT_BITS)
    return Magnitude(smallest=smallest, largest=largest, cutoff=PRIVATE_CUTOFF * heaviest)


def _private(draft: Plan) -> Shape:
    """All of epsilon goes to one Δ: no vote, and the smallest tree that the refinement can use."""
    if draft.study.constants == "paper":
        raise InputError('constants = "paper" cannot be used with `epsilon`')
    depth = 1 if draft.model.quadratic else 2
    return Shape(
        grid=1, sub_signals=1, level_weights=np.array([ROOT_SHARE, *[(1 - ROOT_SHARE) / depth] * depth])
    )


def _paper(draft: Plan) -> Shape:
    """Equations 8 and 9, to the letter wherever the budget allows."""
    m, n, d, budget = draft.study.workers, draft.study.mean_rows, draft.d, draft.bits
    if m is None:
        raise InputError('constants = "paper" needs the number of `workers`')
    log_mn = math.log(max(m * n, 3))
    delta = 2 * d * log_mn**3 * max((m * budget) ** (-1 / d), 2 ** (d / 2) / m**0.5)
    depth = int(math.log2(1 / min(delta, 1)))
    shortest = _level_bits(depth) + 1 + d  # sub-signal
    grid = _grid(spacing=log_mn / n**0.5, d=d, bits=max(budget - shortest, 0))
    count = min(
        math.ceil(budget * math.log(2) / (d * log_mn)), (budget - _bits(grid**d)) // shortest, MAX_SUB_SIGNALS
    )
    return Shape(grid=grid, sub_signals=max(count, 1), level_weights=2.0 ** ((d - 2) * np.arange(depth + 1)))


def _practical(draft: Plan) -> Shape:
    """The deepest tree that the fleet fills, with as many sub-signals as fit."""
    m, d, grid = draft.study.workers, draft.d, _practical_grid(draft)
    if _bits(grid**d) + _bits_for(draft, sub_signals=1, depth=3) > draft.bits:
        grid = 1  # the vote would leave no room for a gradient
    budget = draft.bits - _bits(grid**d)
    leaf_bits = QUADRATIC_LEAF_BITS if draft.model.quadratic and draft.study.refine else MAX_LEAF_BITS

    for depth in range(max(2, leaf_bits // d), 0, -1):
        if depth > 2 and budget < _level_bits(depth) + EXPONENT_BITS + 2 * d:
            continue  # so coarse a Δ could not use the finer levels
        counts = range(1, MAX_SUB_SIGNALS + 1)
        count = max((k for k in counts if _bits_for(draft, sub_signals=k, depth=depth) <= budget), default=1)
        root_share = ROOT_SHARE if count == 1 else 1 / count  # every worker's first
        if m is None or _fills(draft, m, below_root=count * (1 - root_share), depth=depth):
            below = (DECAY if m is None else 2.0 ** max(d - 2, 0)) ** np.arange(depth)
            weights = np.r_[root_share, (1 - root_share) * below / below.sum()]
            return Shape(grid=grid, sub_signals=count, level_weights=weights)
    raise InputError(
        f"{m} workers with {draft.bits} bits each cannot fill mre-c's tree for {d} coefficients; "
        'raise `bits`, or use method = "surrogate"'
    )


def _fills(draft: Plan, m: int, *, below_root: float, depth: int) -> bool:
    """The two conditions of the paper's δ = max((mB)^(-1/d), m^(-1/2)), which is the size of a leaf."""
    n, per_leaf = draft.study.mean_rows, m * below_root / 2 ** (draft.d * depth)
    # The refinement needs two levels to see the curvature change, and few signals at each node.
    if depth <= 2:
        return bool(per_leaf >= min(depth**2, LEAF_SUB_SIGNALS))
    pooled_error = (m * min(n, MOST_USEFUL_ROWS)) ** -0.5
    # On a line, each level is sampled so densely that a leaf may be as fine as the error itself.
    finest_leaf = pooled_error * (LEAF_ERRORS if draft.d > 1 else 1)
    return bool(per_leaf >= max(LEAF_ROWS / n, LEAF_SUB_SIGNALS) and 2.0**-depth >= finest_leaf)


def _practical_grid(draft: Plan) -> int:
    """Spaced so that nearly every worker's cube holds the minimiser: n^(-1/2), as in the paper."""
    voting_rows = draft.study.mean_rows / 2
    if voting_rows < 4 * draft.d:  # too few for the spread of a fit to follow its formula
        return 1
    spread = float(typical_fit(draft, voting_rows).spread.max())
    grid = _grid(spacing=VOTE_SPREADS * spread, d=draft.d, bits=MAX_VOTE_BITS) if spread > 0 else 1
    return grid if grid >= 3 else 1  # a vote costs half the rows, so it must at least halve the cube


def _grid(*, spacing: float, d: int, bits: int) -> int:
    return max(1, min(int(2 / spacing) - 1, 2 ** (min(bits, MAX_VOTE_BITS) // d)))


def _bits_for(draft: Plan, *, sub_signals: int, depth: int) -> int:
    """Many narrow sub-signals beat a few wide ones. But their mean has less noise, so each needs half a
    bit more for each doubling of their number, for rounding to stay below it.
    """
    width = ENTRY_BITS + int(math.log2(sub_signals) / 2)
    if draft.model.quadratic:  # an exact fit to many rows has little other noise
        width += min(int(math.log2(draft.study.mean_rows) / 3), 4)
    return sub_signals * (_level_bits(depth) + EXPONENT_BITS + draft.d * width)


def _scales(draft: Plan, tree: Tree) -> list[float]:
    """The typical size of an entry of Δ at each level. It halves with the step, as the paper's bound does."""
    workers = stand_ins(draft)
    first_level = (
        np.random.default_rng(0).choice([-1.0, 1.0], (workers.workers, tree.d)) * tree.resolution / 2
    )
    at_origin = workers.gradient(np.zeros(tree.d))
    step = _size(workers.gradient(first_level) - at_origin)
    noise = _size(at_origin) / draft.study.mean_rows**0.5
    return [math.hypot(noise, step), *(step / 2**level for level in range(tree.depth))]


def _size(vectors: Floats) -> float:
    return max(float(np.sqrt((vectors**2).mean())), 1e-9)


def _level_bits(depth: int) -> int:
    """For the levels from 0 to the depth, and a spare code."""
    return _bits(depth + 2)


def _bits(codes: int) -> int:
    return (codes - 1).bit_length()
