"""The steps of one signal, each marked with the party that takes it. All are pure, and work on batches.

`keys` are the hashes of the workers' ids. Both parties derive a worker's public noise from its key.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import IntEnum

import numpy as np

from fedshot.arrays import Ints, Payloads, Words, spans
from fedshot.models.rows import Batch, Rows
from fedshot.protocol.estimator import Estimator
from fedshot.protocol.noise import Entropy, Secret
from fedshot.protocol.tally import MOST_ADDENDS, Tally

# Fields handled at once. Encoding stays in cache. A tally takes more, since merging two has a fixed cost.
ENCODED_AT_ONCE, TALLIED_AT_ONCE = 1 << 18, 1 << 21

# Gives the private noise of the workers with these keys.
Secrets = Callable[[Words], Secret]


class Fault(IntEnum):
    """What is wrong with a payload of the right length."""

    NONE = 0
    PADDING = 1
    IMPOSSIBLE_FIELD = 2


def encode_batch(estimator: Estimator, batch: Batch, keys: Words, secret: Secret) -> Payloads:
    """[worker] Rows to payloads, for workers with equal numbers of rows."""
    public = estimator.plan.noise(keys)
    reasons = batch.abstentions if estimator.abstentions else None
    if reasons is not None:  # their rows are not needed, and could be large enough to overflow
        batch = replace(batch, x=batch.x * (reasons == 0)[:, None, None])
    objective = estimator.plan.objective(batch)
    blocks = estimator.statistic.measure(objective, public)
    # Any statistic may have this block. The objective does not know it.
    dropped = np.zeros(len(keys), np.int64) if batch.dropped is None else batch.dropped
    codes = estimator.uplink.encode({"dropped": dropped, **blocks}, public)
    codes = estimator.uplink.protect(codes, secret)
    payloads = estimator.layout.pack(codes)
    if reasons is not None:
        for reason, abstention in estimator.abstentions.items():
            payloads[reasons == reason] = abstention
    return payloads


def find_faults(estimator: Estimator, payloads: Payloads) -> Ints:
    """[aggregator] A `Fault` for each payload. Only those with none are stored."""
    faults = np.zeros(len(payloads), np.int64)
    for first, stop in spans(0, len(payloads), workers_at_once(estimator)):
        codes = estimator.layout.unpack(payloads[first:stop])
        faults[first:stop][estimator.uplink.impossible(codes)] = Fault.IMPOSSIBLE_FIELD
    faults[estimator.layout.badly_padded(payloads)] = Fault.PADDING
    return faults


def tally_payloads(estimator: Estimator, payloads: Payloads, keys: Words) -> Tally:
    """[aggregator] Payloads to exact sums. `fedshot.results.decoding` goes on from these to the result."""
    tally = Tally.empty()
    for reason, abstention in estimator.abstentions.items():
        alike = np.flatnonzero(payloads[:, 0] == abstention[0])  # one byte is a quick first test
        if len(found := alike[(payloads[alike] == abstention).all(axis=1)]):
            payloads, keys = np.delete(payloads, found, axis=0), np.delete(keys, found)
            tally += replace(Tally.empty(), abstentions=Counter({reason: len(found)}))
    for first, stop in spans(0, len(payloads), workers_at_once(estimator, TALLIED_AT_ONCE)):
        codes = estimator.layout.unpack(payloads[first:stop])
        tally += estimator.statistic.tally(estimator.uplink, codes, estimator.plan.noise(keys[first:stop]))
    return tally


def from_entropy(keys: Words) -> Secret:
    return Entropy(len(keys))


def encode_rows(estimator: Estimator, rows: Rows, keys: Words, secrets: Secrets = from_entropy) -> Payloads:
    """[worker] `encode_batch` for workers with any numbers of rows."""
    batches = rows.batches(np.arange(len(keys)), workers_at_once(estimator))
    return encode_batches(estimator, batches, keys, secrets)


def encode_batches(
    estimator: Estimator, batches: Iterable[tuple[Ints, Batch]], keys: Words, secrets: Secrets
) -> Payloads:
    """[worker] The payloads in the order of `keys`. Each batch comes with its workers' places there."""
    payloads = np.empty((len(keys), estimator.layout.bytes), np.uint8)
    for places, batch in batches:
        own_keys = keys[places]
        payloads[places] = encode_batch(estimator, batch, own_keys, secrets(own_keys))
    return payloads


def workers_at_once(estimator: Estimator, fields: int = ENCODED_AT_ONCE) -> int:
    fewest_fields = TALLIED_AT_ONCE // MOST_ADDENDS  # a shorter signal would overflow a tally
    return max(1, fields // max(fewest_fields, len(estimator.layout.sizes)))
