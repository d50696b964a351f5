"""Waves of sites. Each expands its loss around the fit of its own rows and all earlier sites' together."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from fedshot.inference.uncertainty import at_least
from fedshot.methods.forms.local import LocalPolynomial, Settings
from fedshot.methods.forms.schedule import Scheduled, describe, next_admit
from fedshot.models.objective import Quadratic
from fedshot.protocol.estimator import Estimate, Wave
from fedshot.protocol.plan import Plan


class SiteWaves(Scheduled, LocalPolynomial):
    name = "waves"
    advice = "set `in_turn = true`"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.informed = self.settings.informed

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        return msgspec.structs.replace(super().design(draft), admit=next_admit(draft.study, 0))

    def recentre(self, waves: Sequence[Wave]) -> Settings:
        others, polynomials = self.read(waves)
        workers, rows = others.sum(axis=0)[:2]
        prior = Quadratic.around(np.zeros(self.plan.frame.d), np.diag(self.spreads**2))
        centre, curvature, _ = self.solve(polynomials[0].sum(axis=0), self.plan.frame.penalty * rows + prior)
        curvature = at_least(curvature, self.spreads.min() ** 2)
        return msgspec.structs.replace(
            self.settings, centre=centre.tolist(), curvature=curvature.tolist(), informed=round(workers)
        )

    def decode(self, waves: Sequence[Wave]) -> Estimate:
        estimate = super().decode(waves)
        return replace(estimate, details=estimate.details | {"waves": describe(waves, {})})
