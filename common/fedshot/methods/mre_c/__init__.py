"""MRE-C (Salehkaleybar, Sharifnassab and Golestani, JMLR 2021): the gradient, seen at several resolutions.

Each worker votes for the grid point s nearest to its own fit, and measures its gradient at a few random
points of a tree of grids around s. The aggregator rebuilds the fleet's gradient field, and finds where it is
zero.

A grid point that gets a vote is a candidate, and the winner is s*. Each has a cube around it, and a tree of
ever finer grids in that cube. A point p of the tree is a node, and its level is its depth. A sub-signal is a
node and a vector Δ: the worker's gradient at p less that at p's parent, or at the root the gradient itself.

In the paper's order, the files are:

    tree            the grid of the vote, and the tree
    constants       [analyst] their sizes, from m, n, d and B
    sub_signals     [worker] the vote, and each sub-signal
    evidence        [aggregator] the sums at each node
    steps           [aggregator] the vote, redundancy elimination and reconstruction

Then comes our addition, which can place that zero between the grid points:

    refine          which fits are made, and which is kept
    field_basis     the functions that are fitted
    field_fit       one fit, by weighted least squares
    field_errors    its standard errors, and how well it fits

`caveats` says when the vote or the tree has failed, and `details` shows the working.

docs/mre-c.md lists each departure from the paper.
"""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from fedshot.arrays import Ints
from fedshot.methods.mre_c import constants
from fedshot.methods.mre_c.caveats import caveats_of, smoothing_error
from fedshot.methods.mre_c.details import GradientField, details_of, gradient_field_of
from fedshot.methods.mre_c.evidence import read_evidence, tally_sub_signals
from fedshot.methods.mre_c.refine import refine
from fedshot.methods.mre_c.steps import reconstruct, smallest_gradient, vote
from fedshot.methods.mre_c.sub_signals import SubSignals
from fedshot.models.objective import Objective
from fedshot.protocol.blocks import Measurements
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Clipping, GroupScores, Solution
from fedshot.protocol.statistic import Choices, Statistic
from fedshot.protocol.tally import Tally
from fedshot.protocol.typical import z_spreads
from fedshot.protocol.uplink import Uplink

__all__ = ["GradientField", "MreC"]


class MreC(Statistic):
    needs_each_signal = True  # each is sorted by its vote
    settings: constants.Settings

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = msgspec.convert(plan.settings, constants.Settings)
        self.sub_signals = SubSignals(plan, self.settings)
        self.tree, self.blocks = self.sub_signals.tree, self.sub_signals.blocks

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return constants.default_bits(draft)

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        settings = constants.choose_settings(draft)
        magnitude = constants.delta_magnitude(draft, settings)
        return Choices(settings, dict.fromkeys(SubSignals(draft, settings).delta_names, magnitude))

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        return self.sub_signals.measure(objective, public)

    def tally(self, uplink: Uplink, codes: Ints, public: Noise) -> Tally:
        """A Δ is added only to those of the same vote and node, so each signal must be read by itself."""
        return tally_sub_signals(self.sub_signals, uplink.decode(codes, public), public)

    def solve(self, waves: Sequence[Wave]) -> Solution:
        [wave], plan = waves, self.plan
        evidence = read_evidence(self.sub_signals, wave.tally)
        winner = vote(evidence.candidates)
        field = reconstruct(evidence.nodes)
        on_grid = smallest_gradient(evidence.candidates, evidence.nodes, field, winner)
        refined = refine(evidence, field, self.tree, winner, quadratic=plan.model.quadratic)

        workers = float(evidence.candidates.voters.sum())
        rows = workers * plan.study.mean_rows
        solution = Solution(
            point=on_grid,
            confined=True,
            rows=rows,
            curvature=np.zeros((plan.d, plan.d)),
            scores=None,
            added_noise=None,  # from drawing points at random; it is mixed with the sampling error in each Δ
            clipping=Clipping(
                share=evidence.clipped / workers,
                std_error=wave.estimator.uplink.clipped_std_error(workers) / workers,
                expected=True,
            ),
            caveats=caveats_of(plan, self.tree, evidence, winner, refined),
            details=details_of(self.sub_signals, evidence, field, winner, on_grid, refined),
        )
        if refined is None:
            return solution

        # With `refine = false` the answer stays on the grid, and its known distance from the zero is a bias.
        point = refined.point if plan.study.refine else on_grid
        bias = np.outer(refined.bias, refined.bias) + np.outer(point - refined.point, point - refined.point)
        # The fit was kept because its curvature cleared the noise. Where that has heavy tails, it may be why.
        is_gentle = plan.model.smooth and plan.model.largest_curvature
        lifted = 0.0 if is_gentle else refined.curvature_floor * rows
        smoothing = rows * smoothing_error(plan, self.tree, refined)
        return replace(
            solution,
            point=point,
            converged=refined.inside_window,
            curvature=refined.curvature * rows,
            curvature_floor=refined.curvature_floor * rows,
            scores=GroupScores(refined.scores * rows),
            extra_covariance=bias,
            approximation=np.diag(smoothing**2),
            curvature_error=np.diag(smoothing * z_spreads(plan) + lifted),
        )

    def gradient_field(self, tally: Tally) -> GradientField:
        """The whole reconstructed field. A result's details hold one coarse level of it."""
        evidence = read_evidence(self.sub_signals, tally)
        return gradient_field_of(
            self.plan, evidence.nodes, reconstruct(evidence.nodes), vote(evidence.candidates)
        )
