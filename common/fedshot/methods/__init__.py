"""The methods, by name. Each is imported when first used, since a worker needs only one."""

from importlib import import_module

from fedshot.errors import InputError, unknown
from fedshot.protocol.estimator import Estimator
from fedshot.protocol.plan import Plan

METHODS = {
    "mre-c": "mre_c.MreC",
    "average": "average.Average",
    "one-bit": "one_bit.OneBit",
    "surrogate": "surrogate.Surrogate",
    "waves": "waves.Waves",
}


def find_method(name: str) -> type[Estimator]:
    if name not in METHODS:
        raise unknown("method", name, [*METHODS, "auto"])
    return load_estimator(METHODS[name])


def load_estimator(path: str) -> type[Estimator]:
    module, kind = path.rsplit(".", 1)
    method: type[Estimator] = getattr(import_module(f"{__name__}.{module}"), kind)
    return method


def build_estimator(plan: Plan) -> Estimator:
    """The estimator of a plan, whose signals are sure to fit the budget."""
    try:
        estimator = find_method(plan.method).build(plan)
    except ValueError as error:
        raise InputError(f"not a valid plan: {error}") from None
    if not 1 <= estimator.layout.bits <= plan.bits:
        raise InputError(f"the plan asks for {estimator.layout.bits} bits, and its budget is {plan.bits}")
    return estimator
