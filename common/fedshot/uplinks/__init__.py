"""How numbers become bits. The study picks the uplink, whatever the method."""

from fedshot.protocol.uplink import Uplink
from fedshot.study import Study
from fedshot.uplinks.locally_private import LocallyPrivate
from fedshot.uplinks.quantised import Quantised

# By the key of the study that asks for it. The first that is set wins, and with none signals are `Quantised`.
UPLINKS: dict[str, type[Uplink]] = {
    "epsilon": LocallyPrivate,
}


def uplink_for(study: Study) -> type[Uplink]:
    return next((uplink for key, uplink in UPLINKS.items() if getattr(study, key)), Quantised)
