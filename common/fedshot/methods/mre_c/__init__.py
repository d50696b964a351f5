"""MRE-C (Salehkaleybar, Sharifnassab and Golestani, JMLR 2021): a multi-resolution view of the gradient.

A signal is a vote s, and then for each sub-signal the level of p and the codes of Δ. Where p lies within its
level follows from public noise. The aggregator's steps are in `steps`; docs/mre-c.md lists the departures.
"""

from collections.abc import Sequence

import msgspec
import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.methods.mre_c import constants
from fedshot.methods.mre_c.answer import Answer, GradientField
from fedshot.methods.mre_c.evidence import BALLOT, FRACTION_BITS, Evidence, cells, group_count
from fedshot.methods.mre_c.steps import eliminate_redundant
from fedshot.methods.mre_c.tree import ROOT
from fedshot.models.objective import Objectives
from fedshot.protocol.bits import Layout
from fedshot.protocol.estimator import Estimate, Estimator, Wave, with_settings
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally, fixed_point

__all__ = ["GradientField", "MreC"]

# Streams of public noise. Each sub-signal's channel has the next one after these.
HALVES_STREAM, POINTS_STREAM, CHANNEL_STREAM = 0, 1, 2
LEVEL_DRAW_BITS = 12


class MreC(Estimator):
    name = "mre-c"
    private = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = settings = msgspec.convert(plan.settings, constants.Settings)
        self.tree, self.channel = settings.tree(plan.frame.d), settings.channel
        self.scales = np.array(settings.scales)
        # Under local privacy a level in the payload would take a share of epsilon, for nothing.
        self._sends_level = plan.study.epsilon is None
        sub_signal = [constants.level_codes(self.tree.depth) if self._sends_level else 1, *self.channel.sizes]
        self.layout = Layout([self.tree.votes, *sub_signal * settings.sub_signals])
        self._width = len(sub_signal)

        # Sub-signal j draws its level from the j-th slice of the distribution, so that a worker's
        # sub-signals spread over the levels.
        draws = settings.sub_signals << LEVEL_DRAW_BITS
        levels = np.searchsorted(np.cumsum(settings.chances)[:-1], (np.arange(draws) + 0.5) / draws)
        self._level_table = levels.reshape(settings.sub_signals, -1)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return constants.default_bits(draft)

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        return with_settings(draft, constants.choose_settings(draft))

    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        tree, penalty = self.tree, self.plan.frame.penalty
        codes = np.zeros((len(self.layout.sizes), len(objectives.z)), np.int64)
        # The pooled fit weights rows equally, so a worker counts in proportion to its rows. The aggregator
        # adds the penalty once for each worker, and a worker of another weight sends the difference.
        weight = objectives.n / self.plan.study.mean_rows
        centres: Floats = np.zeros(tree.d)
        if tree.votes > 1:
            first_half, objectives = _halves(objectives, public.stream(HALVES_STREAM))
            codes[0] = tree.nearest_vote(first_half.own_minimisers(penalty))
            centres = tree.centres(codes[0])

        def gradient(nodes: Ints) -> Floats:
            points = centres + tree.offsets(nodes)
            own = objectives.gradient(points)
            return own if weight == 1 else own + (1 - 1 / weight) * penalty.gradient(points)

        for slot, draws in enumerate(self._draws(public)):
            levels = self._levels(slot, draws)
            nodes = tree.nodes(levels, draws)
            delta = gradient(nodes)
            if self._level_table[slot, -1] > 0:
                delta -= gradient(nodes >> tree.d) * (nodes != ROOT)[:, None]
            delta *= (weight / self.scales).take(levels)[:, None]
            first = 1 + slot * self._width
            codes[first] = levels if self._sends_level else 0
            noise = public.stream(CHANNEL_STREAM + slot)
            codes[first + 1 : first + self._width] = self.channel.encode(delta, noise).T
        return codes.T

    def impossible(self, codes: Ints) -> Bools:
        return super().impossible(codes) | (codes[:, 1 :: self._width] > self.tree.depth).any(axis=1)

    def tally(self, codes: Ints, public: Noise) -> Tally:
        tree, workers, count = self.tree, len(codes), self.settings.sub_signals
        nodes = np.full((count + 1, workers), BALLOT)
        values = np.zeros((1 + tree.d, count + 1, workers), np.int64)
        clipped: Floats = np.zeros(workers)
        for slot, draws in enumerate(self._draws(public)):
            first = 1 + slot * self._width
            nodes[slot] = tree.nodes(
                codes[:, first] if self._sends_level else self._levels(slot, draws), draws
            )
            own = codes[:, first + 1 : first + self._width]
            received = self.channel.decode(own, public.stream(CHANNEL_STREAM + slot))
            values[1:, slot] = fixed_point(received.values, FRACTION_BITS).T
            clipped = np.maximum(clipped, received.clipped) if slot else received.clipped
        values[0], values[1, count] = 1, fixed_point(clipped, FRACTION_BITS)
        # An eliminated sub-signal adds nothing to its cell, which the sub-signal that was kept has anyway.
        values.reshape(len(values), -1)[:, np.flatnonzero(~eliminate_redundant(nodes))] = 0
        groups = np.tile(public.groups(group_count(tree)), count + 1)
        rows = values.reshape(len(values), -1).T
        return Tally.of(workers, groups, rows, cells(tree, codes[:, 0], nodes).ravel())

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        return self._answer(waves[0].tally).estimate(self.settings.sub_signals)

    def gradient_field(self, tally: Tally) -> GradientField:
        """The whole reconstructed field. `Estimate.details` holds one coarse level of it."""
        return self._answer(tally).field()

    def _answer(self, tally: Tally) -> Answer:
        return Answer(
            self.plan, self.tree, Evidence.read(tally, self.tree, self.scales, self.plan.frame.penalty)
        )

    def _draws(self, public: Noise) -> Ints:
        """(sub-signals, k) words. The low bits of one choose a leaf, and its high half a level."""
        return public.stream(POINTS_STREAM).words_by_place(self.settings.sub_signals).view(np.int64)

    def _levels(self, slot: int, draws: Ints) -> Ints:
        return np.asarray(self._level_table[slot].take(draws >> 32 & (1 << LEVEL_DRAW_BITS) - 1))


def _halves(objectives: Objectives, public: Noise) -> tuple[Objectives, Objectives]:
    """The rows for the vote, and those for the gradients. A lone row serves for both.

    Tables are often sorted, so rows are first dealt alternately and cut at a random place. Each half then
    spans the table, and every row is as likely as any other to reach the gradients.
    """
    n = objectives.n
    if n == 1:
        return objectives, objectives
    dealt = np.r_[0:n:2, 1:n:2]
    cuts = (public.uniform(1)[:, 0] * n).astype(np.int64)
    order = np.lib.stride_tricks.sliding_window_view(np.tile(dealt, 2), n)[cuts]
    return objectives.rows(order[:, : n // 2]), objectives.rows(order[:, n // 2 :])
