"""Integer codes to payload bits and back: fields in order, highest bit first, zero padding."""

from collections.abc import Sequence

import numpy as np

from fedshot.arrays import Bools, Ints, Payloads
from fedshot.errors import FedshotError

WIDEST_FIELD = 62


class Layout:
    """The fields of a signal. Field j holds a code below sizes[j], in the fewest bits that fit it."""

    def __init__(self, sizes: Sequence[int]) -> None:
        if min(sizes, default=1) < 1 or max(sizes, default=1) > 1 << WIDEST_FIELD:
            raise ValueError(f"a field must have between 1 and 2^{WIDEST_FIELD} codes")
        self.sizes = np.array(sizes, np.int64)
        widths = np.searchsorted(1 << np.arange(WIDEST_FIELD + 1), self.sizes)
        self.bits = int(widths.sum())
        self.bytes = -(-self.bits // 8)

        # Work on 64-bit words. A field ends in one word and may begin in the one before it.
        ends = np.cumsum(widths)
        self._words = max(1, -(-self.bits // 64))
        self._word = np.maximum(ends - 1, 0) // 64
        self._shift = (-ends % 64).astype(np.uint64)[:, None]
        self._mask = ((1 << widths) - 1).astype(np.uint64)[:, None]
        self._first_fields = np.searchsorted(self._word, np.arange(self._words))
        self._split = np.flatnonzero(ends - widths < self._word * 64)

    def pack(self, codes: Ints) -> Payloads:
        """(k, fields) codes to (k, bytes) payloads."""
        if self.impossible(codes).any():
            raise FedshotError("a code does not fit its field")
        fields = codes.T.astype(np.uint64, order="C")
        shifted = fields << self._shift
        if self._words == 1:  # reduceat is several times slower
            words = np.bitwise_or.reduce(shifted, axis=0, keepdims=True)
        else:
            words = np.bitwise_or.reduceat(shifted, self._first_fields, axis=0)
            words[self._word[self._split] - 1] |= fields[self._split] >> (64 - self._shift[self._split])
        return np.ascontiguousarray(words.T.astype(">u8", order="C").view(np.uint8)[:, : self.bytes])

    def unpack(self, payloads: Payloads) -> Ints:
        """(k, bytes) payloads to (k, fields) codes, which may be `impossible`."""
        padded = np.zeros((len(payloads), 8 * self._words), np.uint8)
        padded[:, : self.bytes] = payloads
        words = padded.view(">u8").T.astype(np.uint64, order="C")
        fields = words[self._word] >> self._shift
        fields[self._split] |= words[self._word[self._split] - 1] << (64 - self._shift[self._split])
        fields &= self._mask
        codes: Ints = fields.view(np.int64).T
        return codes

    def impossible(self, codes: Ints) -> Bools:
        """Which signals hold a code that no worker sends."""
        return np.asarray(((codes < 0) | (codes >= self.sizes)).any(axis=1))

    def badly_padded(self, payloads: Payloads) -> Bools:
        return np.asarray(payloads[:, -1] & ((1 << -self.bits % 8) - 1) != 0)
