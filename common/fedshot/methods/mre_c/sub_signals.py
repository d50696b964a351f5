"""[worker] MRE-C's signal: a vote s, and then for each sub-signal the level of a point p and a vector Δ.

At level 0, p is s and Δ is the worker's gradient there. Below that, Δ is the gradient at p less the gradient
at p's parent. Those two points are close, so Δ is small and has little noise. Where p lies within its level
follows from public noise, and takes no bits.
"""

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.methods.mre_c.constants import Settings
from fedshot.methods.mre_c.tree import ROOT
from fedshot.methods.own_fits import own_fits
from fedshot.models.objective import Objective
from fedshot.protocol.blocks import Block, Integer, Measurements, Vector
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan

HALVES_STREAM, POINTS_STREAM, FIRST_DELTA_STREAM = 0, 1, 2
LEVEL_DRAWS = 1 << 12  # equally likely ones, from which a sub-signal's level is looked up


class SubSignals:
    """Each has a slot in the signal, numbered from 0."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self.plan, self.tree, self.count = plan, settings.tree(plan.d), settings.sub_signals
        self.scales = np.array(settings.scales)
        self.level_names = [f"level {slot}" for slot in range(self.count)]
        self.delta_names = [f"delta {slot}" for slot in range(self.count)]

        # Slot j draws its level from the j-th slice of the distribution, so that a worker's sub-signals
        # spread over the levels.
        quantiles = (np.arange(self.count * LEVEL_DRAWS) + 0.5) / (self.count * LEVEL_DRAWS)
        self._level_of_draw = np.searchsorted(np.cumsum(settings.chances)[:-1], quantiles).reshape(
            self.count, -1
        )

        # The aggregator could repeat that draw, so under privacy the level is not given a share of epsilon.
        self._sends_levels = plan.study.epsilon is None
        deepest, spare = (self.tree.depth, 1) if self._sends_levels else (0, 0)
        self.blocks: list[Block] = [Integer(name="vote", highest=self.tree.grid_points - 1)]
        for slot, (level, delta) in enumerate(zip(self.level_names, self.delta_names, strict=True)):
            stream = FIRST_DELTA_STREAM + slot
            self.blocks += [
                Integer(name=level, highest=deepest, spare_codes=spare),
                Vector(name=delta, key="channel", stream=stream, entries=plan.d, fewest_bits=1 + plan.d),
            ]

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        tree, penalty = self.tree, self.plan.penalty
        # The pooled fit weights rows equally, so a worker counts in proportion to its rows.
        weight = objective.rows / self.plan.study.mean_rows
        votes: Ints = np.zeros(objective.workers, np.int64)
        centres: Floats = np.zeros(tree.d)
        if tree.grid_points > 1:
            first_half, objective = _halves(objective, public.stream(HALVES_STREAM))
            votes = tree.nearest_grid_point(own_fits(first_half, penalty))
            centres = tree.centres(votes)

        def gradient(nodes: Ints) -> Floats:
            points = centres + tree.offsets(nodes)
            own = objective.gradient(points)
            # The aggregator adds the penalty once a worker, so one of another weight sends the rest.
            return own if weight == 1 else own + (1 - 1 / weight) * penalty.gradient(points)

        measured: dict[str, Ints | Floats] = {"vote": votes}
        for slot, draws in enumerate(self._draws(public)):
            levels = self._levels(slot, draws)
            nodes = tree.nodes(levels, draws)
            delta = gradient(nodes)
            if self._level_of_draw[slot].any():  # else this slot is always the root
                delta -= gradient(tree.parents(nodes)) * (nodes != ROOT)[:, None]
            delta *= (weight / self.scales).take(levels)[:, None]
            measured[self.level_names[slot]] = levels if self._sends_levels else np.zeros_like(levels)
            measured[self.delta_names[slot]] = delta
        return measured

    def nodes(self, received: Measurements, public: Noise) -> list[Ints]:
        """[aggregator] Each slot's p."""
        nodes = []
        for slot, draws in enumerate(self._draws(public)):
            levels = received[self.level_names[slot]] if self._sends_levels else self._levels(slot, draws)
            nodes.append(self.tree.nodes(levels, draws))
        return nodes

    def _draws(self, public: Noise) -> Ints:
        """(slots, k) words. The low bits of one choose a leaf, and its high half a level."""
        return public.stream(POINTS_STREAM).words_by_place(self.count).view(np.int64)

    def _levels(self, slot: int, draws: Ints) -> Ints:
        return np.asarray(self._level_of_draw[slot].take((draws >> 32) & (LEVEL_DRAWS - 1)))


def _halves(objective: Objective, public: Noise) -> tuple[Objective, Objective]:
    """The rows for the vote, and those for the gradients. A lone row serves for both.

    Tables are often sorted, so rows are first dealt alternately and cut at a random place. Each half then
    spans the table, and every row is as likely as any other to reach the gradients.
    """
    n = objective.rows
    if n == 1:
        return objective, objective
    dealt = np.r_[0:n:2, 1:n:2]
    cuts = (public.uniform(1)[:, 0] * n).astype(np.int64)
    order = np.lib.stride_tricks.sliding_window_view(np.tile(dealt, 2), n)[cuts]
    return objective.subset(order[:, : n // 2]), objective.subset(order[:, n // 2 :])
