"""[analyst] A study to its first plan: the method, then the statistic's constants, then the uplink's."""

import msgspec

from fedshot.errors import InputError
from fedshot.methods import build_estimator, methods_named
from fedshot.methods.auto import choose_method
from fedshot.protocol import schedule
from fedshot.protocol.plan import Plan
from fedshot.protocol.statistic import Start
from fedshot.study import Study
from fedshot.study.standardise import standard_coordinates
from fedshot.study.terms import ExpandedFormula
from fedshot.uplinks import uplink_for


def first_plan(study: Study, formula: ExpandedFormula) -> Plan:
    """The plan knows only what the study says. A study that cannot work is refused here."""
    coordinates = standard_coordinates(study, formula)
    draft = Plan(
        study=study,
        formula=formula,
        origin=coordinates.origin.tolist(),
        basis=coordinates.basis.tolist(),
        unit=coordinates.unit,
        method=study.method,
        bits=1,
    )
    name, reason = choose_method(draft) if study.method == "auto" else (study.method, "")
    return _completed(draft, name, reason, start=None)


def later_plan(last: Plan, start: Start) -> Plan:
    """The one plan of a later round. `last` already has that round's number and study."""
    reason = f"in round {last.round}, every worker describes its loss near the last round's answer"
    return _completed(last.changed(settings={}, wave=0), "surrogate", reason, start)


def _completed(draft: Plan, name: str, reason: str, start: Start | None) -> Plan:
    study = draft.study
    method = next(method for method in methods_named(name) if method.suits(draft))
    statistic, uplink = method.statistic_class(), uplink_for(study)
    if statistic.needs_additive_loss and not draft.model.additive:
        described = f"{name} in the form {method.form!r}" if method.form else name
        raise InputError(f"{described} cannot fit {study.family}, whose loss is not a sum over rows")
    if statistic.needs_each_signal and not uplink.shows_each_signal:
        raise InputError(f"{name} reads each signal by itself, and this study shows only their sums")
    draft = draft.changed(
        method=name,
        reason=reason,
        admit=schedule.first_admit(study) if method.in_waves else 1.0,
        bits=study.bits or statistic.default_bits(draft),
    )

    choices = statistic.choose(draft, uplink) if start is None else statistic.choose_at(draft, uplink, start)
    settings = ({"form": method.form} if method.form else {}) | msgspec.to_builtins(choices.settings)
    blocks = statistic(draft.changed(settings=settings)).blocks
    if study.bits is None:
        draft = draft.changed(bits=max(draft.bits, uplink.fewest_bits(blocks)))
    elif study.bits < uplink.fewest_bits(blocks):
        raise InputError(
            f"too few bits: bits = {draft.bits} is too small for {name} with {draft.d} coefficients; "
            f"the smallest that works is {uplink.fewest_bits(blocks)}"
        )
    settings |= uplink.choose(draft, blocks, choices.magnitudes) | (
        {"informed": 0} if method.in_waves else {}
    )
    plan = Plan.from_bytes(draft.changed(settings=settings).data)  # exactly what a worker will see
    return build_estimator(plan).plan
