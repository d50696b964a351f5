"""Workers answer in waves, each from a plan centred on the estimate from those before.

Each worker still sends one signal. The feedback is on the downlink, so this lies outside the model of
Salehkaleybar et al. and outside their lower bound.
"""

from typing import ClassVar

from fedshot.errors import InputError
from fedshot.methods.forms import WithForms
from fedshot.protocol.plan import Plan


class Waves(WithForms):
    name = "waves"
    forms: ClassVar = {
        "fleet": "fleet.FleetWaves",
        "local": "sites.SiteWaves",
        "private": "private.PrivateWaves",
    }

    @classmethod
    def choose(cls, draft: Plan) -> str:
        study = draft.study
        if not study.downlink:
            raise InputError('waves needs a downlink; with `downlink = false` use method "surrogate"')
        if study.workers is None:
            raise InputError("waves needs `workers`, the number expected; a rough figure will do")
        if study.epsilon is not None:
            return "private"
        return "local" if study.has_sites else "fleet"
