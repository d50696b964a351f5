"""[analyst] MRE-C's constants, from m, n, d and B. docs/mre-c.md sets them beside the paper's."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.methods.local_fits import minimiser_spread, stand_ins
from fedshot.methods.mre_c.tree import Tree
from fedshot.protocol.estimator import require_bits
from fedshot.protocol.plan import Plan
from fedshot.study import Positive
from fedshot.uplinks import Channel, Quantiser, Sampler

MAX_D = 6
MAX_LEAF_BITS = 12  # d·t; bounds the tally, whatever the size of the fleet
QUADRATIC_LEAF_BITS = 8  # the refinement fits such a loss exactly, so a finer tree would only cost time
MAX_VOTE_BITS = 24
MAX_SUB_SIGNALS = 64

FEWEST_PER_LEAF, ROWS_PER_LEAF = 3, 50  # sub-signals of all levels but the root, and the rows behind them
VOTE_SPREADS = 3  # the grid's spacing, in standard deviations of a local minimiser
ROOT_SHARE = 0.4  # of lone sub-signals that go to level 0
DECAY = 0.6  # of the chance of each further level, where m is unknown
PRIVATE_REACH = 6.0  # in typical sizes of Δ
EXPONENT_BITS = 4
REACHES = {1: (6, 6), 2: (1.5, 24), 3: (0.5, 128), 4: (0.25, 4096)}  # in typical sizes, by exponent bits


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    grid: Annotated[int, Meta(ge=1, le=1 << MAX_VOTE_BITS)]
    sub_signals: Annotated[int, Meta(ge=1, le=MAX_SUB_SIGNALS)]
    chances: Annotated[list[Annotated[float, Meta(gt=0, le=1)]], Meta(min_length=1)]  # of each level
    scales: list[Positive]  # Δ is divided by its level's scale before it enters the channel
    channel: Channel

    def tree(self, d: int) -> Tree:
        """Raises ValueError unless the settings suit d coefficients."""
        tree = Tree(d, self.grid, len(self.chances) - 1)
        if d > MAX_D or d * tree.depth > MAX_LEAF_BITS or tree.votes > 1 << MAX_VOTE_BITS:
            raise ValueError("the grids of mre-c are too large")
        if len(self.scales) != len(self.chances) or not math.isclose(sum(self.chances), 1):
            raise ValueError("mre-c needs a scale for each level, and chances that add up to 1")
        if self.channel.entries != d:
            raise ValueError("the channel must have one entry for each coefficient")
        return tree


def level_codes(depth: int) -> int:
    """One more than there are levels, so that a level of all ones is never valid."""
    return depth + 2


def default_bits(draft: Plan) -> int:
    """The paper's d·log₂(mn), and room for two sub-signals at least."""
    study, d = draft.study, draft.frame.d
    two = _bits(_practical_grid(draft) ** d) + _signal_bits(draft, MAX_LEAF_BITS // d, 2)
    return max(two, math.ceil(d * math.log2((study.workers or 1) * study.mean_rows)))


def choose_settings(draft: Plan) -> Settings:
    d = draft.frame.d
    if d > MAX_D:
        raise InputError(
            f"mre-c takes at most {MAX_D} coefficients, since its tree grows as 2^d, and the model has {d}; "
            'use method = "waves" or "surrogate"'
        )
    if draft.study.epsilon is not None:
        return _private(draft, draft.study.epsilon)
    require_bits(draft, _bits(level_codes(2)) + 1 + d)
    tree, chances, count = _paper(draft) if draft.study.constants == "paper" else _practical(draft)
    channel = _channel(draft, (draft.bits - _bits(tree.votes)) // count - _bits(level_codes(tree.depth)))
    return Settings(tree.grid, count, (chances / chances.sum()).tolist(), _scales(draft, tree), channel)


def _private(draft: Plan, epsilon: float) -> Settings:
    """All of epsilon goes to one Δ: there is no vote, and public noise alone says the level."""
    study, d = draft.study, draft.frame.d
    if study.constants == "paper":
        raise InputError('constants = "paper" cannot be used with `epsilon`')
    tree = Tree(d, 1, 1 if draft.frame.loss.quadratic else 2)
    chances = [ROOT_SHARE, *[(1 - ROOT_SHARE) / tree.depth] * tree.depth]
    reaches = np.full(d, PRIVATE_REACH * study.most_rows / study.mean_rows)
    return Settings(1, 1, chances, _scales(draft, tree), Sampler.fitted(reaches, draft.bits, epsilon))


def _paper(draft: Plan) -> tuple[Tree, Floats, int]:
    """Equations 8 and 9, to the letter wherever the budget allows."""
    m, n, d, budget = draft.study.workers, draft.study.mean_rows, draft.frame.d, draft.bits
    if m is None:
        raise InputError('constants = "paper" needs the number of `workers`')
    log = math.log(max(m * n, 3))
    delta = 2 * d * log**3 * max((m * budget) ** (-1 / d), 2 ** (d / 2) / m**0.5)
    depth = int(math.log2(1 / min(delta, 1)))
    smallest = _bits(level_codes(depth)) + 1 + d
    grid = _grid(log / n**0.5, d, budget - smallest)
    count = min(math.ceil(budget * math.log(2) / (d * log)), (budget - _bits(grid**d)) // smallest)
    return Tree(d, grid, depth), 2.0 ** ((d - 2) * np.arange(depth + 1)), min(count, MAX_SUB_SIGNALS)


def _practical(draft: Plan) -> tuple[Tree, Floats, int]:
    """The deepest tree that the fleet fills, with as many sub-signals as fit."""
    m, d, grid = draft.study.workers, draft.frame.d, _practical_grid(draft)
    if _bits(grid**d) + _signal_bits(draft, 3, 1) > draft.bits:
        grid = 1
    budget = draft.bits - _bits(grid**d)
    exact = draft.frame.loss.quadratic and draft.study.refine
    for depth in range(max(2, (QUADRATIC_LEAF_BITS if exact else MAX_LEAF_BITS) // d), 0, -1):
        count = max(1, sum(_signal_bits(draft, depth, k) <= budget for k in range(1, MAX_SUB_SIGNALS + 1)))
        root_share = ROOT_SHARE if count == 1 else 1 / count
        if depth > 2 and budget < _bits(level_codes(depth)) + EXPONENT_BITS + 2 * d:
            continue
        if m is None or _fills(m, draft.study.mean_rows, count * (1 - root_share), d, depth):
            below = (DECAY if m is None else 2.0 ** max(d - 2, 0)) ** np.arange(depth)
            return Tree(d, grid, depth), np.r_[root_share, (1 - root_share) * below / below.sum()], count
    raise InputError(
        f"{m} workers with {draft.bits} bits each cannot fill mre-c's tree for {d} coefficients; "
        'raise `bits`, or use method = "surrogate"'
    )


def _fills(m: int, n: float, below_root: float, d: int, depth: int) -> bool:
    """The paper's δ = max((mB)^(-1/d), m^(-1/2)), with a practical constant in place of log³(mn)."""
    per_leaf = m * below_root / (1 << d * depth)
    if depth <= 2:  # the refinement needs two levels to see curvature change, and few signals at each node
        return per_leaf >= min(depth**2, FEWEST_PER_LEAF)
    return (
        per_leaf >= max(ROWS_PER_LEAF / n, FEWEST_PER_LEAF)
        and m * min(n, 64) >= (80 if d > 1 else 1) << 2 * depth
    )


def _practical_grid(draft: Plan) -> int:
    """Spaced so that nearly every worker's cube holds the minimiser: n^(-1/2), as in the paper."""
    d, half = draft.frame.d, draft.study.mean_rows / 2
    if half < 4 * d:
        return 1
    spread = minimiser_spread(draft, half).max()
    grid = _grid(VOTE_SPREADS * float(spread), d, MAX_VOTE_BITS) if spread > 0 else 1
    return grid if grid >= 3 else 1  # a vote costs half the rows, so it must at least halve the cube


def _grid(resolution: float, d: int, bits: int) -> int:
    return max(1, min(int(2 / resolution) - 1, 1 << (min(bits, MAX_VOTE_BITS) // d)))


def _signal_bits(draft: Plan, depth: int, count: int) -> int:
    """For this many sub-signals. Many narrow ones beat a few wide ones, until rounding is the main noise."""
    width = 3 + int(math.log2(count) / 2)
    if draft.frame.loss.quadratic:  # an exact fit to many rows has little other noise
        width += min(int(math.log2(draft.study.mean_rows) / 3), 4)
    return count * (_bits(level_codes(depth)) + EXPONENT_BITS + draft.frame.d * width)


def _channel(draft: Plan, bits: int) -> Channel:
    d, study = draft.frame.d, draft.study
    exponent_bits = min(max(bits - 2 * d, 1), EXPONENT_BITS)
    low, high = REACHES[exponent_bits]
    heaviest = min(max(study.most_rows / study.mean_rows, 1), 1024) ** (exponent_bits / EXPONENT_BITS)
    return Quantiser.fitted(
        np.ones(d), min(bits, exponent_bits + 24 * d), low, high * heaviest, exponent_bits
    )


def _scales(draft: Plan, tree: Tree) -> list[float]:
    """The typical size of an entry of Δ at each level. It halves with the step, as the paper's bound does."""
    rows, origin = stand_ins(draft), np.zeros(tree.d)
    corners = np.random.default_rng(0).choice([-1.0, 1.0], (len(rows.z), tree.d)) * tree.resolution / 2
    at_origin = rows.gradient(origin)
    step = _size(rows.gradient(corners) - at_origin)
    noise = _size(at_origin) / draft.study.mean_rows**0.5
    return [math.hypot(noise, step), *(step / 2**level for level in range(tree.depth))]


def _size(vectors: Floats) -> float:
    return max(float(np.sqrt((vectors**2).mean())), 1e-9)


def _bits(codes: int) -> int:
    return (codes - 1).bit_length()
