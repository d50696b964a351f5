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
    workers: int
    estimate: dict[str, float]  # empty until a signal arrives
    std_error: dict[str, float] | None = None
    interval: dict[str, tuple[float, float]] | None = None  # 95%
    freedom: float | None = None  # of the t distribution behind the intervals
    widening: float | None = None  # how many times wider they are than the pooled fit's would be
    reliable: bool
    findings: list[Finding]
    privacy: str  # what the aggregator can learn
    details: dict[str, Any] = {}  # the method's own
    pooled: dict[str, float] | None = None  # rehearsals only
    pooled_std_error: dict[str, float] | None = None
