"""What a worker measures, and how the sums become an estimate. A method is a row of the table below."""

from fedshot.errors import InputError, unknown
from fedshot.protocol.estimator import Estimator, Method
from fedshot.protocol.plan import Plan
from fedshot.uplinks import uplink_for

ROWS_FOR_OWN_FIT = 20  # for each coefficient; with fewer, a worker's own fit is too far from the pooled one


def _private(draft: Plan) -> bool:
    return draft.study.epsilon is not None


def _private_quadratic(draft: Plan) -> bool:
    return _private(draft) and draft.model.quadratic


def _sites(draft: Plan) -> bool:
    return not _private(draft) and draft.study.has_sites


def _quadratic_fleet(draft: Plan) -> bool:
    return draft.model.quadratic and not draft.study.has_sites


def _own_fits(draft: Plan) -> bool:
    return _sites(draft) or (not _private(draft) and draft.study.mean_rows >= ROWS_FOR_OWN_FIT * draft.d)


LATE_START = "too few workers came in the early waves"

METHODS = [
    Method(name="mre-c", statistic="mre_c.MreC"),
    Method(name="average", statistic="average.OwnFit"),
    Method(name="one-bit", statistic="average.OneBit"),
    # One plan: each worker sends a polynomial that stands in for its loss.
    Method(name="surrogate", form="private", suits=_private_quadratic, statistic="private.BoundedExpansion"),
    Method(name="surrogate", form="exact", suits=_quadratic_fleet, statistic="exact.ExactQuadratic"),
    Method(name="surrogate", form="local", suits=_own_fits, statistic="local.LocalPolynomial"),
    Method(
        name="surrogate",
        form="box",
        statistic="box.BoxPolynomial",
        if_biased='use method "waves", more `bits` or a smaller `radius`',
    ),
    # Several plans, each centred on the estimate from the signals before it.
    Method(
        name="waves",
        form="private",
        suits=_private,
        statistic="private.BoundedExpansion",
        in_waves=True,
        if_biased=LATE_START,
    ),
    Method(
        name="waves",
        form="local",
        suits=_sites,
        statistic="local.LocalPolynomial",
        in_waves=True,
        if_biased="set `in_turn = true`",
    ),
    Method(
        name="waves", form="fleet", statistic="fleet.WhitenedExpansion", in_waves=True, if_biased=LATE_START
    ),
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
