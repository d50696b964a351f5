"""[aggregator] From the tally to the estimate, with the reasons to doubt it and the working shown."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedshot.arrays import Bools, Floats, Ints
from fedshot.methods.mre_c.evidence import Evidence
from fedshot.methods.mre_c.refine import POOR_FIT, Refined, refine
from fedshot.methods.mre_c.steps import filled_levels, reconstruct, smallest_gradient, vote
from fedshot.methods.mre_c.tree import Tree
from fedshot.models.coordinates import Frame
from fedshot.protocol.estimator import Estimate
from fedshot.protocol.plan import Plan
from fedshot.results.result import Finding

FEWEST_WORKERS = 10
MOST_ABSENT = 0.1  # share of workers whose cubes miss the estimate
LARGEST_PULL = 1.5  # standard errors by which those workers may pull on it
OVERHANG = 1.25  # how far a fit holds, in half edges from a cube's centre
SHOWN_VOTES = 16
SHOWN_NODES = 256


@dataclass(frozen=True)
class GradientField:
    """The reconstructed gradient of the mean loss, penalty included, over the cube that won the vote."""

    levels: Ints  # (nodes,)
    points: Floats  # (nodes, d) in the table's units
    gradients: Floats  # (nodes, d) in the table's units
    counts: Ints  # (nodes,) sub-signals at each


class Answer:
    """The aggregator's side of the paper, and then the refinement."""

    def __init__(self, plan: Plan, tree: Tree, evidence: Evidence) -> None:
        self.plan, self.tree, self.evidence = plan, tree, evidence
        self.winner = int(np.searchsorted(evidence.votes, vote(evidence.votes, evidence.voters)))
        self.centres = tree.centres(evidence.votes)
        self.gradients = reconstruct(evidence.nodes)
        self.levels = filled_levels(evidence.nodes, self.gradients, self.winner)

    def field(self) -> GradientField:
        nodes, frame = self.evidence.nodes, self.plan.frame
        known = (nodes.candidates == self.winner) & ~np.isnan(self.gradients[:, 0])
        points, gradients = frame.coefficients(nodes.points[known]), _unscaled(frame, self.gradients[known])
        return GradientField(nodes.levels[known], points, gradients, nodes.counts[known].astype(np.int64))

    def estimate(self, sub_signals: int) -> Estimate:
        evidence = self.evidence
        on_grid = self.centres[self.winner]
        if self.levels:
            on_grid = smallest_gradient(evidence.nodes, self.gradients, self.levels[-1])
        refined = refine(evidence, self.gradients, self.tree, self.plan.frame.loss.quadratic)
        point, uncertainty = (refined.point, refined.uncertainty) if refined else (on_grid, None)
        if uncertainty and not self.plan.frame.loss.smooth:  # the bias left at a kink is only guessed
            uncertainty = replace(uncertainty, approximate=True)
        if not self.plan.study.refine:
            if uncertainty:
                covariance = uncertainty.covariance + np.outer(on_grid - point, on_grid - point)
                uncertainty = replace(uncertainty, covariance=covariance, approximate=True)
            point = on_grid
        details = self._details(sub_signals, on_grid, refined)
        return Estimate(point, uncertainty, evidence.clipped, self._findings(refined), details)

    def _findings(self, refined: Refined | None) -> list[Finding]:
        study, voters = self.plan.study, self.evidence.voters
        if self.tree.depth == 0:
            message = "the paper's constants give a tree of one node, so the estimate is the vote alone"
            return [Finding("too-coarse", f'{message}; use constants = "practical"')]
        if refined is None or voters.sum() < FEWEST_WORKERS:
            return [Finding("too-few-signals", f"too few signals to fill mre-c's tree: {voters.sum():.0f}")]

        findings = []
        if not refined.curved:
            findings.append(Finding("flat", self._flat(refined.flattest)))
        elif not refined.settled:
            findings.append(Finding("no-convergence", "the fitted gradient has no root near the estimate"))
        if refined.misfit > POOR_FIT:
            message = "the gradients vary more than the tree resolves; lower `radius` or raise `bits`"
            findings.append(Finding("poor-fit", message))

        outside = np.abs(self.centres - refined.point).max(axis=1) > self.tree.resolution * OVERHANG
        absent = voters[outside].sum() / voters.sum()
        # The gradient of a quadratic loss is known beyond the cube in which it was measured.
        fatal = not (self.plan.frame.loss.quadratic and study.refine)
        advice = '; use method = "surrogate" or "waves"' * fatal
        if outside[self.winner]:
            message = "the gradient's root lies past the edge of the cube that won the vote"
            findings.append(Finding("edge-of-cube", message + advice, fatal))
        elif absent > MOST_ABSENT or (outside.any() and self._pull(refined, outside) > LARGEST_PULL):
            message = f"the workers disagree: {absent:.1%} voted for a cube that does not hold the estimate"
            findings.append(Finding("split-vote", message + advice, fatal))
        if not study.refine and np.abs(refined.point).max() >= 1:  # no grid point is on the edge itself
            findings.append(
                Finding("edge-of-box", "the root is at the edge of the search box; raise `radius`")
            )
        return findings

    def _pull(self, refined: Refined, outside: Bools) -> float:
        """How far these candidates' voters would move the estimate, if their gradients ran straight to it."""
        nodes, voters = self.evidence.nodes, self.evidence.voters
        roots, count = nodes.levels == 0, len(voters)
        # Their curvature, as a multiple of the fleet's: workers with more rows have more.
        weights = ~roots * nodes.counts * 4.0**nodes.levels
        own, usual = (
            np.bincount(nodes.candidates, weights * (change * nodes.steps).sum(axis=1), count)
            for change in (nodes.means, nodes.steps @ refined.curvature)
        )
        multiples = np.divide(own, usual, out=np.ones(count), where=usual > 0)
        gradients = multiples[:, None] * (refined.point - self.centres) @ refined.curvature
        gradients[nodes.candidates[roots]] += nodes.means[roots]
        move = np.linalg.pinv(refined.curvature) @ (voters[outside] @ gradients[outside]) / voters.sum()
        return float((np.abs(move) / (np.linalg.norm(refined.shifts, axis=0) + 1e-100)).max())

    def _flat(self, direction: Floats) -> str:
        basis = self.plan.frame.basis
        involved = np.abs(basis @ direction) / np.linalg.norm(basis, axis=1)
        names = [
            n for n, part in zip(self.plan.model.names, involved, strict=True) if part > involved.max() / 3
        ]
        return (
            f"the signals show no clear curvature along {', '.join(names)}: "
            "the terms are collinear, the outcome is separated, or the signals are too few"
        )

    def _details(self, sub_signals: int, on_grid: Floats, refined: Refined | None) -> dict[str, Any]:
        evidence, nodes, frame = self.evidence, self.evidence.nodes, self.plan.frame

        def named(point: Floats) -> dict[str, float]:
            return dict(zip(self.plan.model.names, frame.coefficients(point).tolist(), strict=True))

        def level(number: int) -> dict[str, int]:
            counts = nodes.counts[(nodes.candidates == self.winner) & (nodes.levels == number)]
            size = 1 << (frame.d * number)
            return {"level": number, "nodes": size, "filled": len(counts), "sub_signals": int(counts.sum())}

        ranking = np.argsort(-evidence.voters, kind="stable")[:SHOWN_VOTES]
        sent, kept = int(evidence.voters.sum()) * sub_signals, int(nodes.counts.sum())
        small = self.levels[: (SHOWN_NODES.bit_length() - 1) // frame.d + 1]
        shown = small[-1] if small else np.zeros(0, np.int64)
        return {
            "vote": {
                "grid_points": self.tree.votes,
                "candidates": len(evidence.votes),
                "leading": [
                    {"point": named(self.centres[i]), "votes": int(evidence.voters[i])} for i in ranking
                ],
            },
            "sub_signals": {"per_worker": sub_signals, "kept": kept, "eliminated": sent - kept},
            "levels": [level(number) for number in range(self.tree.depth + 1)],
            "grid_estimate": named(on_grid),
            "refined_estimate": named(refined.point) if refined else None,
            "refinement": refined
            and {"bumps": refined.bumps, "radius": refined.radius, "misfit": refined.misfit},
            "field": {
                "level": max(len(small) - 1, 0),
                "points": frame.coefficients(nodes.points[shown]).tolist(),
                "gradients": _unscaled(frame, self.gradients[shown]).tolist(),
                "box_points": nodes.points[shown].tolist(),
                "box_gradients": self.gradients[shown].tolist(),
            },
        }


def _unscaled(frame: Frame, gradients: Floats) -> Floats:
    """Gradients in φ, in the table's units."""
    return np.asarray(np.linalg.solve(frame.basis.T, gradients.T).T * frame.unit**2)
