"""[aggregator] Where MRE-C's own assumptions fail: the tree is too coarse, or the vote is wrong."""

import numpy as np

from fedshot.arrays import Bools, Floats
from fedshot.methods.mre_c.evidence import Evidence
from fedshot.methods.mre_c.refine import POOR_FIT, Refined
from fedshot.methods.mre_c.tree import Tree
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Finding
from fedshot.protocol.typical import intercept_direction, tail_factor, vague_columns, z_spreads

# A worker is absent from the estimate if its cube does not reach it. Lower limits would flag the few stray
# votes of any large fleet. tests/methods/test_mre_c.py has fleets on both sides.
OVERHANG = 1.25  # how far a fit holds, in half edges from a cube's centre
MOST_ABSENT = 0.1  # share of the workers
LARGEST_PULL = 1.5  # standard errors by which the absent workers may pull on the estimate
ILL_CONDITIONED = (
    10.0  # the curvature's condition number, which is about 1 where the study describes its columns well
)
SMOOTHED = 0.4  # the share of a bound that the refinement leaves; benchmarks/verdict.py checks it


def caveats_of(
    plan: Plan, tree: Tree, evidence: Evidence, winner: int, refined: Refined | None
) -> list[Finding]:
    if tree.depth == 0:
        message = "the paper's constants give a tree of one node, so the estimate is the vote alone"
        return [Finding("too-coarse", f'{message}; use constants = "practical"')]
    if refined is None:
        workers = evidence.candidates.voters.sum()
        return [Finding("too-few-signals", f"too few signals to fill mre-c's tree: {workers:.0f}")]

    caveats = _wrong_cube(plan, tree, evidence, winner, refined)
    if refined.misfit > POOR_FIT:
        message = "the gradients vary more than the tree resolves; lower `radius` or raise `bits`"
        caveats.append(Finding("poor-fit", message))
    weakest, strongest = np.linalg.eigvalsh(refined.curvature)[[0, -1]]
    is_gentle = plan.model.smooth and plan.model.largest_curvature and strongest < ILL_CONDITIONED * weakest
    may_be_sharp = not (plan.model.quadratic or is_gentle)
    if may_be_sharp and plan.study.box is None and vague_columns(plan.study):
        message = (
            "the rows may fill little of the study's ranges, and the tree is then too coarse where it matters"
        )
        caveats.append(Finding("poor-fit", message))
    if not plan.study.refine and np.abs(refined.point).max() >= 1:  # no grid point is on the edge itself
        caveats.append(Finding("edge-of-box", "the root is at the edge of the search box; raise `radius`"))
    return caveats


def smoothing_error(plan: Plan, tree: Tree, refined: Refined) -> Floats:
    """(d,) the error in the mean gradient along each axis, from knowing it only at the leaves.

    The fitted polynomial follows a smooth slope between two leaves, except for terms that grow as the cube of
    their distance h in eta. At a kink it misses the square too. Far apart, the error is in proportion to h.
    """
    spreads, intercept, model = z_spreads(plan), intercept_direction(plan), plan.model
    # A fit that had to leave out its finer bumps resolves less than the leaves do.
    leaves, bumps = 2 * tree.resolution / 2**tree.depth, len(refined.basis.bump_widths)
    h = max(leaves, refined.basis.radius / 2 ** (bumps + 2)) * spreads.max()
    row_curvature = abs(float(intercept @ refined.curvature @ intercept))
    ratio, bends = model.third_derivative_ratio(row_curvature), h / model.bend_length(residual_spread=1)
    strayed = ratio * h * min((ratio * bends) ** 2 if model.smooth else bends, 1)
    return np.asarray(SMOOTHED * tail_factor(plan) * strayed * row_curvature * spreads)


def _wrong_cube(plan: Plan, tree: Tree, evidence: Evidence, winner: int, refined: Refined) -> list[Finding]:
    candidates = evidence.candidates
    absent = np.abs(candidates.points - refined.point).max(axis=1) > tree.resolution * OVERHANG
    share = candidates.voters[absent].sum() / candidates.voters.sum()
    # The gradient of a quadratic loss is known beyond the cube in which it was measured.
    fatal = not (plan.model.quadratic and plan.study.refine)
    advice = '; use method = "surrogate" or "waves"' if fatal else ""
    if absent[winner]:
        message = "the gradient's root lies past the edge of the cube that won the vote"
        return [Finding("edge-of-cube", message + advice, fatal)]
    if share > MOST_ABSENT or (absent.any() and _pull(evidence, refined, absent) > LARGEST_PULL):
        message = f"the workers disagree: {share:.1%} voted for a cube that does not hold the estimate"
        return [Finding("split-vote", message + advice, fatal)]
    return []


def _pull(evidence: Evidence, refined: Refined, absent: Bools) -> float:
    """How far these candidates' voters would move the estimate, if their gradients ran straight on to it."""
    nodes, candidates = evidence.nodes, evidence.candidates
    is_root, count = nodes.levels == 0, len(candidates.voters)

    # Each candidate's curvature as a multiple of the fleet's: workers with more rows have more. A step halves
    # with each level, so 4^level makes every sub-signal count alike.
    weights = ~is_root * nodes.counts * 4.0**nodes.levels
    observed = np.bincount(nodes.cubes, weights * (nodes.means * nodes.steps).sum(axis=1), count)
    expected = np.bincount(
        nodes.cubes, weights * (nodes.steps @ refined.curvature * nodes.steps).sum(axis=1), count
    )
    multiples = np.divide(observed, expected, out=np.ones(count), where=expected > 0)

    gradients = multiples[:, None] * (refined.point - candidates.points) @ refined.curvature
    gradients[nodes.cubes[is_root]] += nodes.means[is_root]
    pull = candidates.voters[absent] @ gradients[absent] / candidates.voters.sum()
    move = np.linalg.pinv(refined.curvature) @ pull
    return float((np.abs(move) / (np.linalg.norm(refined.errors, axis=0) + 1e-100)).max())
