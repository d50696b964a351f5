"""The interface of a channel: a vector of real numbers to codes, and back without bias."""

from dataclasses import dataclass

from fedshot.arrays import Floats


@dataclass(frozen=True)
class Received:
    values: Floats  # (k, entries) unbiased, unless clipped
    clipped: Floats  # (k,) its mean estimates the share of workers whose vector was clipped
