"""The path of a signal: rows to payload on a worker, payload to tally on the aggregator."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from fedshot.arrays import Ints, Payloads, Words
from fedshot.models.rows import Batch, Rows
from fedshot.protocol.estimator import Estimator
from fedshot.protocol.noise import Entropy, Secret
from fedshot.protocol.tally import Tally
from fedshot.uplinks.randomised_response import randomise

CHUNK_FIELDS = 1 << 18  # codes handled at once: bounds memory, and stays in cache


class Fault(IntEnum):
    """What is wrong with a payload of the right length."""

    NONE = 0
    PADDING = 1
    IMPOSSIBLE_FIELD = 2


def from_entropy(keys: Words) -> Secret:
    return Entropy(len(keys))


def encode_batch(estimator: Estimator, batch: Batch, keys: Words, private: Secret) -> Payloads:
    """[worker] The payloads of workers with equal numbers of rows."""
    plan = estimator.plan
    codes = estimator.encode(plan.frame.objectives(batch), plan.noise(keys))
    if plan.study.epsilon is not None:
        codes = randomise(codes, estimator.layout.sizes, plan.study.epsilon, private)
    return estimator.layout.pack(codes)


def encode_rows(
    estimator: Estimator, rows: Rows, keys: Words, private: Callable[[Words], Secret] = from_entropy
) -> Payloads:
    """[worker] The payload of each worker, in order."""
    payloads = np.empty((len(keys), estimator.layout.bytes), np.uint8)
    for workers, batch in rows.batches(_chunk(estimator)):
        payloads[workers] = encode_batch(estimator, batch, keys[workers], private(keys[workers]))
    return payloads


def find_faults(estimator: Estimator, payloads: Payloads) -> Ints:
    """[aggregator] A `Fault` for each payload."""
    faults = np.zeros(len(payloads), np.int64)
    for part in _parts(estimator, len(payloads)):
        faults[part][estimator.impossible(estimator.layout.unpack(payloads[part]))] = Fault.IMPOSSIBLE_FIELD
    faults[estimator.layout.badly_padded(payloads)] = Fault.PADDING
    return faults


def tally_payloads(estimator: Estimator, payloads: Payloads, keys: Words) -> Tally:
    """[aggregator] The tally of payloads that have no fault."""
    tally = Tally.empty()
    for part in _parts(estimator, len(payloads), CHUNK_FIELDS * 8):
        tally += estimator.tally(estimator.layout.unpack(payloads[part]), estimator.plan.noise(keys[part]))
    return tally


def _chunk(estimator: Estimator, fields: int = CHUNK_FIELDS) -> int:
    return max(1, fields // max(16, len(estimator.layout.sizes)))


def _parts(estimator: Estimator, workers: int, fields: int = CHUNK_FIELDS) -> list[slice]:
    size = _chunk(estimator, fields)
    return [slice(first, first + size) for first in range(0, workers, size)]
