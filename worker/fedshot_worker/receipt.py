"""What became of the signals that a worker, fleet or relay sent."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from fedshot.errors import FedshotError
from fedshot.protocol.wire import ACCEPTED, EXPLANATIONS, OUTCOME_NAMES, Signals

LISTED_REFUSALS = 1_000


@dataclass(frozen=True)
class Refused:
    source: str  # the worker, or the file or line that could not be read
    outcome: str
    reason: str

    @classmethod
    def worker(cls, worker: bytes, outcome: int) -> "Refused":
        source = f"worker {worker[:80].decode(errors='replace')!r}"
        return cls(source, OUTCOME_NAMES[outcome], EXPLANATIONS[outcome])

    def __str__(self) -> str:
        return f"{self.source}: {self.outcome}: {self.reason}"


OnRefusal = Callable[[Refused], None]  # called as soon as each is known


def ignore_refusal(refusal: Refused) -> None:
    pass


@dataclass
class Receipt:
    """The fields are the keys of the JSON output."""

    counted: int = 0
    already_counted: int = 0
    refused: int = 0
    refusals: list[Refused] = field(default_factory=list)  # the first 1,000
    stale: int = 0  # signals that were kept although the worker's rows have changed
    replaced: int = 0  # signals of workers that have made more than one
    max_payload_bits: int = 0
    message_bytes: int = 0  # of all the protobuf messages, without retries

    def __iadd__(self, other: "Receipt") -> "Receipt":
        self.counted += other.counted
        self.already_counted += other.already_counted
        self.refused += other.refused
        self.refusals = (self.refusals + other.refusals)[:LISTED_REFUSALS]
        self.stale += other.stale
        self.replaced += other.replaced
        self.max_payload_bits = max(self.max_payload_bits, other.max_payload_bits)
        self.message_bytes += other.message_bytes
        return self

    @property
    def signals(self) -> int:
        return self.counted + self.already_counted + self.refused

    def add(
        self, signals: Signals, outcomes: bytes, message_bytes: int, on_refusal: OnRefusal = ignore_refusal
    ) -> None:
        counted, already_counted = map(outcomes.count, ACCEPTED)
        self.counted += counted
        self.already_counted += already_counted
        self.message_bytes += message_bytes
        if counted or already_counted:
            self.max_payload_bits = max(self.max_payload_bits, signals.bits)
        if counted + already_counted < len(signals):
            for worker, outcome in zip(signals.ids, outcomes, strict=True):
                if outcome not in ACCEPTED:
                    self.refuse(Refused.worker(worker, outcome), on_refusal)

    def refuse(self, refusal: Refused, on_refusal: OnRefusal = ignore_refusal) -> None:
        on_refusal(refusal)
        self.refused += 1
        if len(self.refusals) < LISTED_REFUSALS:
            self.refusals.append(refusal)

    def raise_if_refused(self) -> None:
        if self.refused:
            first = self.refusals[0]
            kinds = Counter(refusal.outcome for refusal in self.refusals)
            summary = (
                f"{self.refused:,} of {self.signals:,} signals were refused ({', '.join(kinds)}), first "
            )
            raise FedshotError(f"{summary * (self.signals > 1)}{first}")
