"""How much goes into one SubmitBatch: as much as the link carries in good time, and any proxy lets by."""

import numpy as np

from fedshot import limits
from fedshot.protocol.wire import Signals, join_ids
from fedshot.v1 import fedshot_pb2 as pb

BATCH_SIGNALS = 1 << 15
BATCH_BYTES = 1 << 20
# Crosses 9.6 kbit/s in 14 s, yet is more than the burst that a shaped link lets through at full speed.
FIRST_BYTES = 1 << 14
# Far enough inside a call's deadline that the link may become several times slower.
TARGET_SECONDS = 10.0


def most_signals(width: int) -> int:
    """How many signals, of `width` bytes each, are gathered before they are sent."""
    return max(1, min(BATCH_SIGNALS, BATCH_BYTES // max(1, width)))


class Batches:
    """Signals, ready to be cut into requests of any size."""

    def __init__(self, signals: Signals) -> None:
        self._signals, self._workers = signals, join_ids(signals.ids)
        id_ends = np.flatnonzero(np.frombuffer(self._workers, np.uint8) == 0) + 1
        self._id_starts = np.concatenate([[0], id_ends])
        self._bytes_before = self._id_starts + signals.width * np.arange(len(signals) + 1)

    def starting_at(self, first: int, size: int) -> tuple[pb.SubmitBatchRequest, int]:
        """A request for as many signals as fit `size` bytes, but for one at least, and their number."""
        signals = self._signals
        stop = int(np.searchsorted(self._bytes_before, self._bytes_before[first] + size, "right")) - 1
        stop = min(max(stop, first + 1), first + limits.MAX_BATCH_SIGNALS)
        request = pb.SubmitBatchRequest(
            plan=signals.plan,
            bits=signals.bits,
            workers=self._workers[self._id_starts[first] : self._id_starts[stop]],
            payloads=signals.payloads[first * signals.width : stop * signals.width],
        )
        return request, stop - first


class BatchSize:
    """The bytes of ids and payloads in the next batch, learnt from how the earlier ones fared."""

    def __init__(self) -> None:
        self.bytes = FIRST_BYTES
        self._largest = BATCH_BYTES
        self._has_failed = False

    def answered(self, size: int, seconds: float, was_full: bool) -> None:
        in_target = round(size * TARGET_SECONDS / max(seconds, 1e-3))
        if seconds > TARGET_SECONDS:
            # The wait may be the aggregator's, which a tiny batch would not shorten.
            self.bytes = min(self.bytes, max(in_target, FIRST_BYTES))
        elif was_full:
            # A link's speed has misled us once, so from then on it is not trusted with a leap.
            limit = min(2 * self.bytes, self._largest) if self._has_failed else self._largest
            self.bytes = min(max(in_target, self.bytes), limit)

    def failed(self, size: int) -> None:
        """No answer came, perhaps because the batch took too long."""
        self.bytes = max(1, min(size // 2, FIRST_BYTES, self.bytes))
        self._has_failed = True

    def too_large(self, size: int) -> None:
        self.bytes = self._largest = max(1, min(size, self.bytes) // 2)
