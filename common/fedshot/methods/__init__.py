"""What a worker measures, and how the sums become an estimate. A method is a row of the table below."""

from fedshot.errors import InputError, unknown
from fedshot.methods.budget import has_few_workers
from fedshot.protocol.estimator import Estimator, Method
from fedshot.protocol.plan import Plan
from fedshot.uplinks import uplink_for

ROWS_FOR_OWN_FIT = 20  # for each coefficient; with fewer, a worker's own fit is too far from the pooled one


def _private(draft: Plan) -> bool:
    return draft.study.epsilon is not None


def _private_at_centre(draft: Plan) -> bool:
    return _private(draft) and (draft.model.quadratic or _later(draft))


def _later(draft: Plan) -> bool:
    return draft.round > 1


def _whole_losses(draft: Plan) -> bool:
    return not _private(draft) and has_few_workers(draft)


def _quadratic_fleet(draft: Plan) -> bool:
    return draft.model.quadratic and not draft.study.has_sites and not _later(draft)


def _own_fits(draft: Plan) -> bool:
    has_many_rows = draft.study.mean_rows >= ROWS_FOR_OWN_FIT * draft.d
    return _whole_losses(draft) or (has_many_rows and not _private(draft) and not _later(draft))


METHODS = [
    Method(name="mre-c", statistic="mre_c.MreC"),
    Method(name="average", statistic="average.OwnFit"),
    Method(name="one-bit", statistic="average.OneBit"),
    # One plan: each worker sends a polynomial that stands in for its loss.
    Method(name="surrogate", form="private", suits=_private_at_centre, statistic="private.BoundedExpansion"),
    Method(name="surrogate", form="exact", suits=_quadratic_fleet, statistic="exact.ExactQuadratic"),
    Method(name="surrogate", form="local", suits=_own_fits, statistic="local.LocalPolynomial"),
    Method(name="surrogate", form="fleet", suits=_later, statistic="fleet.WhitenedExpansion"),
    Method(name="surrogate", form="box", statistic="box.BoxPolynomial"),
    # Several plans, each centred on the estimate from the signals before it.
    Method(name="waves", form="private", suits=_private, statistic="private.BoundedExpansion", in_waves=True),
    Method(name="waves", form="local", suits=_whole_losses, statistic="local.LocalPolynomial", in_waves=True),
    Method(name="waves", form="fleet", statistic="fleet.WhitenedExpansion", in_waves=True),
]
METHOD_NAMES = list(dict.fromkeys(method.name for method in METHODS))


def methods_named(name: str) -> list[Method]:
    methods = [method for method in METHODS if method.name == name]
    if not methods:
        raise unknown("method", name, ["auto", *METHOD_NAMES])
    return methods


def build_estimator(plan: Plan) -> Estimator:
    """The parts that a plan names."""
    for method in METHODS:
        if (method.name, method.form) == (plan.method, plan.settings.get("form")):
            return Estimator(plan, method, uplink_for(plan.study))
    form = f" in the form {plan.settings['form']!r}" if "form" in plan.settings else ""
    raise InputError(f"not a valid plan: this fedshot has no method {plan.method!r}{form}")
