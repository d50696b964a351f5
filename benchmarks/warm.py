"""Imported once before calls are timed, so that none of them pays for a lazy import."""

import fedshot
from fedshot.methods import METHOD_NAMES
from fedshot.simulation import Experiment, simulate
from measuring import Case
from pooled_glm import pooled_glm

case = Case("logistic", 200, 2, 2)
pooled_glm(case.table(), case.formula, case.family)
for method in METHOD_NAMES:
    fedshot.fit(case.formula, case.table(), **case.keys | {"method": method})
simulate([Experiment("logistic", "mre-c", 1000)])
