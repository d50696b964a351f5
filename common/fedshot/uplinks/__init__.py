"""How numbers become bits. The study picks the uplink, whatever the method."""

from fedshot.errors import InputError
from fedshot.protocol.uplink import Uplink
from fedshot.study import Study
from fedshot.uplinks.locally_private import LocallyPrivate
from fedshot.uplinks.quantised import Quantised

# By the keys of the study that ask for it, in alphabetical order.
UPLINKS: dict[tuple[str, ...], type[Uplink]] = {
    (): Quantised,
    ("epsilon",): LocallyPrivate,
}


def uplink_for(study: Study) -> type[Uplink]:
    """Each key promises the workers something, so an uplink that keeps only some of them will not do."""
    asked = tuple(sorted({key for keys in UPLINKS for key in keys if getattr(study, key)}))
    if asked not in UPLINKS:
        raise InputError(f"a study cannot set {' and '.join(f'`{key}`' for key in asked)} together")
    return UPLINKS[asked]
