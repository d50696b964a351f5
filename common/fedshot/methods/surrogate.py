"""Each worker sends a polynomial that stands in for its loss. The aggregator adds them and minimises."""

from typing import ClassVar

from fedshot.methods.forms import WithForms
from fedshot.protocol.plan import Plan

ROWS_FOR_OWN_FIT = 20  # for each coefficient


class Surrogate(WithForms):
    name = "surrogate"
    forms: ClassVar = {
        "exact": "exact.ExactQuadratic",
        "box": "box.BoxPolynomial",
        "local": "local.LocalPolynomial",
        "private": "private.PrivateQuadratic",
    }

    @classmethod
    def choose(cls, draft: Plan) -> str:
        study, quadratic = draft.study, draft.frame.loss.quadratic
        if study.epsilon is not None:
            return "private" if quadratic else "box"
        if study.has_sites:
            return "local"
        if quadratic:
            return "exact"
        return "local" if study.mean_rows >= ROWS_FOR_OWN_FIT * draft.frame.d else "box"
