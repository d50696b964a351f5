"""The checks on signals that need no knowledge of who was counted. All work on whole batches."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedshot.protocol.estimator import Estimator
from fedshot.protocol.noise import worker_keys
from fedshot.protocol.steps import Fault, find_faults
from fedshot.protocol.wire import Signals, valid_ids
from fedshot.v1 import fedshot_pb2 as pb

Outcomes = NDArray[np.uint8]

FAULT_OUTCOMES = {
    Fault.NONE: pb.COUNTED,
    Fault.PADDING: pb.BAD_PADDING,
    Fault.IMPOSSIBLE_FIELD: pb.IMPOSSIBLE_FIELD,
}
OUTCOME_OF_FAULT = np.array([FAULT_OUTCOMES[fault] for fault in Fault], np.uint8)


def screen(estimator: Estimator | None, signals: Signals) -> Outcomes:
    """The outcome that each signal would have under a new id, in an open study."""
    if estimator is None:
        return np.full(len(signals), pb.UNKNOWN_PLAN, np.uint8)
    if signals.bits != estimator.layout.bits or len(signals.payloads) != len(signals) * signals.width:
        return np.full(len(signals), pb.WRONG_LENGTH, np.uint8)
    outcomes = OUTCOME_OF_FAULT[find_faults(estimator, signals.table)]
    if (sites := estimator.plan.study.sites) is not None:
        listed = listed_ids(sites)
        outcomes[[worker not in listed for worker in signals.ids]] = pb.UNLISTED
    outcomes[~valid_ids(signals.ids)] = pb.BAD_ID
    sound = outcomes == pb.COUNTED
    if estimator.plan.admit < 1 and sound.any():
        admitted = estimator.plan.admits(worker_keys(signals.select(sound).ids))
        outcomes[sound] = np.where(admitted, pb.COUNTED, pb.NOT_ADMITTED)
    return outcomes


@lru_cache(maxsize=8)
def listed_ids(sites: tuple[str, ...]) -> frozenset[bytes]:
    return frozenset(site.encode() for site in sites)
