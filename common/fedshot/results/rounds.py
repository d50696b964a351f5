"""[analyst] Rounds: the plan of a study's next run, centred on the result of the last.

Each worker sends one more signal, from the same rows or from new ones. It expands its loss at the last
answer, which is then far nearer than anything that the first plan knew. So one plan serves, whichever method
ran before, and it can travel as a file.
"""

import hashlib

import msgspec
import numpy as np

from fedshot.errors import InputError
from fedshot.methods.planning import later_plan
from fedshot.methods.wave_fit import LONGEST_STEP
from fedshot.models.quadratic import NEGLIGIBLE, at_least
from fedshot.protocol.plan import Plan
from fedshot.protocol.statistic import Start
from fedshot.protocol.typical import intercept_direction, typical_curvature, z_spreads
from fedshot.results.result import Result


def next_plan(plan: Plan, result: Result) -> Plan:
    """`plan` is any plan of the round that gave this result."""
    if not result.estimate:
        raise InputError("there is no estimate to centre the next round on, since no worker has answered")
    if list(result.estimate) != plan.names or result.round != plan.round:
        raise InputError("the result is not that of this plan's round")
    # A new seed gives new public noise, and tells the workers' outboxes that this is a new question.
    digest = hashlib.sha256(msgspec.json.encode([plan.study.seed, result.estimate])).digest()
    study = msgspec.structs.replace(plan.study, seed=int.from_bytes(digest[:6]), deadline=None)
    return later_plan(plan.changed(study=study, stated_round=plan.round + 1), _start(plan, result))


def _start(plan: Plan, result: Result) -> Start:
    point = plan.coordinates.point(np.array(list(result.estimate.values())))
    curvature = np.array(result.details.get("curvature", 0.0))
    # Without a clear curvature or a fit that holds, a first estimate can be further off than the null model.
    faults = {finding.kind for finding in result.findings if finding.fatal}
    is_lost = faults & {"edge-of-box", "poor-fit"} or (faults and result.widening is None)
    if is_lost and plan.round == 1 and not plan.study.has_sites:
        point, curvature = 0 * point, 0 * curvature
    if curvature.shape != (plan.d, plan.d) or np.trace(curvature) <= 0:
        curvature = np.diag(typical_curvature(plan) * z_spreads(plan) ** 2)
    curvature = at_least(curvature, NEGLIGIBLE * np.trace(curvature))

    move = 0.0 if result.reliable else LONGEST_STEP
    if plan.round > 1 and not result.reliable and not plan.model.quadratic:
        # The last round took one Newton step from its centre, and a long one can overshoot.
        step, intercept = point - plan.settings["centre"], intercept_direction(plan)
        length = float(step @ curvature @ step / (intercept @ curvature @ intercept)) ** 0.5
        move = min(length, LONGEST_STEP)
        point -= step * (1 - move / max(length, 1e-100))
    return Start(
        point=point, curvature=curvature, dispersion=result.details.get("dispersion", 1.0), move=move
    )
