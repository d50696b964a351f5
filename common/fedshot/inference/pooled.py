"""The fit on all rows in one place. Rehearsals report it beside the result; no method may import it.

Each Newton step is one pass over the rows, a part at a time, so they need never be in memory together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedshot.arrays import Floats, spans
from fedshot.models.newton import Derivatives, Function, minimise
from fedshot.models.quadratic import Quadratic, spectrum
from fedshot.models.rows import Rows
from fedshot.protocol.plan import Plan
from fedshot.study import SMALLEST_FLEET
from fedshot.system.pool import HERE, Pool

JITTER = 1e-13  # keeps collinear columns solvable
LAST_STEP = 1e-3  # in eta
PART_VALUES, PARTS_IN_TASK = 1 << 16, 128  # a part stays in cache

# Gives the rows of the workers from `first` up to `stop`.
RowSource = Callable[[int, int], Rows]


@dataclass(frozen=True, kw_only=True)
class PooledLoss(Function):
    """The mean loss over the rows of all workers."""

    convex = True

    plan: Plan
    source: RowSource
    workers: int
    rows: int
    pool: Pool = HERE

    @property
    def quadratic(self) -> bool:
        return self.plan.model.quadratic

    @property
    def penalty(self) -> Quadratic:
        return self.plan.penalty + Quadratic.spherical(self.plan.d, JITTER)

    @property
    def parts(self) -> list[tuple[int, int]]:
        """Spans of workers whose rows are taken together. That is one worker, where rows interact."""
        size = PART_VALUES * self.workers // (self.rows * (self.plan.d + 1))
        return spans(0, self.workers, size if self.plan.model.additive else 1)

    def minimiser(self, start: Floats, tolerance: float = 1e-12) -> Floats:
        """In φ."""
        return np.asarray(minimise(self, self.penalty, start[None], tolerance=tolerance).points[0])

    def derivatives(self, points: Floats) -> Derivatives:
        parts, task = self.parts, partial(_derivatives, self.plan, self.source, points, self.rows)
        tasks = (partial(task, parts[first:stop]) for first, stop in spans(0, len(parts), PARTS_IN_TASK))
        return _total(list(self.pool.run(tasks)))


def pooled_fit(plan: Plan, rows: Rows, start: Floats | None = None) -> tuple[Floats, Floats] | None:
    """Coefficients and standard errors: clustered by worker for a fleet, and robust by row for sites.

    None if the loss has no one minimum, as when terms are collinear or the outcome is separated.
    """
    loss = PooledLoss(plan=plan, source=rows.span, workers=len(rows.counts), rows=len(rows.x))
    point = loss.minimiser(np.zeros(plan.d) if start is None else plan.coordinates.point(start))
    at_point = loss.derivatives(point[None])
    curvature = loss.rows * (at_point.curvature[0] + loss.penalty.curvature)
    # Without the jitter's pull, which would bring any fit to rest.
    step = np.linalg.solve(curvature, loss.rows * (at_point.gradient[0] + plan.penalty.gradient(point)))
    # Where the fit runs away, the loss falls ever less, but the steps in eta do not shrink.
    still_moving = np.abs(rows.x @ (plan.coordinates.basis @ step)).max() / plan.unit > LAST_STEP
    if still_moving or not spectrum(curvature)[2].all():
        return None
    score_to_move = np.linalg.solve(curvature, plan.coordinates.basis.T)  # in the table's units
    variances = np.zeros(plan.d)
    for part in (rows.span(*span) for span in loss.parts):
        scores = plan.objective(part.pooled()).expand(point).scores[0]
        scores[: len(part.x)] += plan.penalty.gradient(point)
        if SMALLEST_FLEET <= loss.workers < loss.rows:
            scores = np.add.reduceat(scores, part.starts)
        variances += ((scores @ score_to_move) ** 2).sum(axis=0)
    return plan.coordinates.coefficients(point), np.sqrt(variances)


def _derivatives(
    plan: Plan, source: RowSource, points: Floats, all_rows: int, parts: Sequence[tuple[int, int]]
) -> Derivatives:
    """These parts' share of the mean loss."""
    shares = []
    for part in (source(*span) for span in parts):
        own, weight = plan.objective(part.pooled()).derivatives(points), len(part.x) / all_rows
        shares.append(Derivatives(own.value * weight, own.gradient * weight, own.curvature * weight))
    return _total(shares)


def _total(shares: list[Derivatives]) -> Derivatives:
    return Derivatives(
        value=np.sum([share.value for share in shares], axis=0),
        gradient=np.sum([share.gradient for share in shares], axis=0),
        curvature=np.sum([share.curvature for share in shares], axis=0),
    )
