"""[aggregator] MRE-C's working, for the report: the vote, the levels and the gradient field."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedshot.arrays import Floats, Ints
from fedshot.methods.mre_c.evidence import Evidence
from fedshot.methods.mre_c.refine import Refined
from fedshot.methods.mre_c.steps import Candidates, Nodes, filled_levels
from fedshot.methods.mre_c.sub_signals import SubSignals
from fedshot.protocol.plan import Plan

SHOWN_CANDIDATES, SHOWN_NODES = 16, 256


@dataclass(frozen=True, kw_only=True)
class GradientField:
    """The reconstructed gradient of the mean loss, penalty included, over the cube that won the vote."""

    levels: Ints  # (nodes,)
    points: Floats  # (nodes, d) in the table's units
    gradients: Floats  # (nodes, d) in the table's units
    counts: Ints  # (nodes,) sub-signals at each


def gradient_field_of(plan: Plan, nodes: Nodes, field: Floats, winner: int) -> GradientField:
    known = (nodes.cubes == winner) & ~np.isnan(field[:, 0])
    return GradientField(
        levels=nodes.levels[known],
        points=plan.coordinates.coefficients(nodes.points[known]),
        gradients=plan.coordinates.gradients(field[known]),
        counts=nodes.counts[known].astype(np.int64),
    )


def details_of(
    sub_signals: SubSignals,
    evidence: Evidence,
    field: Floats,
    winner: int,
    on_grid: Floats,
    refined: Refined | None,
) -> dict[str, Any]:
    """docs/mre-c.md describes the keys."""
    plan, tree, nodes = sub_signals.plan, sub_signals.tree, evidence.nodes
    sent, kept = int(evidence.candidates.voters.sum()) * sub_signals.count, int(nodes.counts.sum())
    return {
        "vote": {
            "grid_points": tree.grid_points,
            "candidates": len(evidence.candidates.voters),
            "leading": _leading(plan, evidence.candidates),
        },
        "sub_signals": {"per_worker": sub_signals.count, "kept": kept, "eliminated": sent - kept},
        "levels": [_level(plan, nodes, winner, level) for level in range(tree.depth + 1)],
        "grid_estimate": plan.coefficients(on_grid),
        "refined_estimate": refined and plan.coefficients(refined.point),
        "refinement": refined and _refinement(refined),
        "field": _coarse_field(plan, nodes, field, winner),
    }


def _leading(plan: Plan, candidates: Candidates) -> list[dict[str, Any]]:
    ranking = np.argsort(-candidates.voters, kind="stable")[:SHOWN_CANDIDATES]
    return [
        {"point": plan.coefficients(candidates.points[i]), "votes": int(candidates.voters[i])}
        for i in ranking
    ]


def _level(plan: Plan, nodes: Nodes, winner: int, level: int) -> dict[str, int]:
    counts = nodes.counts[(nodes.cubes == winner) & (nodes.levels == level)]
    return {
        "level": level,
        "nodes": 2 ** (plan.d * level),
        "filled": len(counts),
        "sub_signals": int(counts.sum()),
    }


def _refinement(refined: Refined) -> dict[str, float]:
    return {"bumps": len(refined.basis.bump_widths), "radius": refined.basis.radius, "misfit": refined.misfit}


def _coarse_field(plan: Plan, nodes: Nodes, field: Floats, winner: int) -> dict[str, Any]:
    """The finest level that is filled and small enough to draw."""
    levels = filled_levels(nodes, field, winner)
    small = [found for level, found in enumerate(levels) if 2 ** (plan.d * level) <= SHOWN_NODES]
    shown = small[-1] if small else np.zeros(0, np.int64)
    return {
        "level": max(len(small) - 1, 0),
        "points": plan.coordinates.coefficients(nodes.points[shown]).tolist(),
        "gradients": plan.coordinates.gradients(field[shown]).tolist(),
        "box_points": nodes.points[shown].tolist(),
        "box_gradients": field[shown].tolist(),
    }
