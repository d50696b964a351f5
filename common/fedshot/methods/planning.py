"""[analyst] A study to its first plan."""

import msgspec

from fedshot.errors import InputError
from fedshot.methods import build_estimator, find_method
from fedshot.methods.auto import choose_method
from fedshot.protocol.plan import Plan
from fedshot.protocol.typical import standardise
from fedshot.study import Study
from fedshot.study.terms import Model


def first_plan(study: Study, model: Model) -> Plan:
    """The plan knows only what the study says. A study that cannot work is refused here."""
    origin, basis, unit = standardise(study, model)
    draft = Plan(
        study=study, model=model, origin=origin.tolist(), basis=basis.tolist(), unit=unit, method="", bits=1
    )
    name, reason = choose_method(draft) if study.method == "auto" else (study.method, "")
    method, draft = find_method(name), msgspec.structs.replace(draft, method=name, reason=reason)
    if study.epsilon is not None and not method.private:
        raise InputError(f'{name} cannot decode private signals; remove `epsilon` or use method "auto"')
    plan = method.design(msgspec.structs.replace(draft, bits=study.bits or method.default_bits(draft)))
    plan = Plan.from_bytes(plan.data)  # exactly what a worker will see
    build_estimator(plan)
    return plan
