"""Theorem 6 of the MRE-C paper: one bit for each coefficient, with an error of O(n^-1/2 + m^-1/2)."""

from fedshot.methods.average import Average
from fedshot.protocol.plan import Plan
from fedshot.uplinks import Channel


class OneBit(Average):
    """Bit j is 1 with probability (1 + θⱼ)/2, which is what a dithered quantiser of one bit does."""

    name = "one-bit"

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return draft.frame.d

    @classmethod
    def _channel(cls, draft: Plan, bits: int) -> Channel:
        return super()._channel(draft, draft.frame.d)
