"""What a study found. The fields are the keys of the JSON output."""

from typing import Any

from msgspec import Struct

from fedshot.protocol.solution import Finding


class Result(Struct, frozen=True, kw_only=True):
    formula: str
    family: str
    method: str
    reason: str  # why `auto` chose the method
    bits: int
    max_payload_bits: int
    round: int = 1
    workers: int  # that answered
    abstained: int = 0  # workers that could not
    rows: int | None = None  # behind the estimate, where the signals or a rehearsal show that
    dropped: int | None = None  # rows with a missing value, likewise
    estimate: dict[str, float]  # empty until a signal arrives
    std_error: dict[str, float] | None = None
    interval: dict[str, tuple[float, float]] | None = None  # 95%
    freedom: float | None = None  # of the t distribution behind the intervals
    widening: float | None = None  # the most times by which one is wider than the pooled fit's
    reliable: bool
    findings: list[Finding]
    privacy: str  # what the aggregator can learn
    details: dict[str, Any] = {}  # the method's own
    pooled: dict[str, float] | None = None  # rehearsals only
    pooled_std_error: dict[str, float] | None = None
