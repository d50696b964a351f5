"""What statistics assume when they choose a default budget, or say which is too small."""

from fedshot.protocol.plan import Plan

FLEET_BITS = 64  # for each coefficient: the most that a fleet's default budget should be
FINE_BITS = 16  # for each number: from here on, rounding is lost in the sampling error of any worker
SIZE_BITS = 3  # for each block, to say roughly how large its numbers are
WORKERS_FOR_GRADIENTS = 10  # for each coefficient: with fewer, gradients alone cannot find the answer in time


def has_few_workers(draft: Plan) -> bool:
    """Whether each must describe its whole loss, as sites do, and by default gets the bits for that."""
    study = draft.study
    few = study.workers is not None and study.workers < WORKERS_FOR_GRADIENTS * draft.d
    return study.has_sites or (few and study.mean_rows > 1 and study.bits is None)
