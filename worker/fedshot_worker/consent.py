"""The worker has the last word on what it answers."""

from collections.abc import Collection
from dataclasses import dataclass

from fedshot.errors import InputError
from fedshot.protocol.plan import Plan


@dataclass(frozen=True)
class Consent:
    """What a worker's owner accepts. None accepts anything."""

    max_epsilon: float | None = None
    max_delta: float = 0.0  # only with max_epsilon
    columns: Collection[str] | None = None

    def check(self, plan: Plan) -> None:
        study = plan.study
        if self.max_epsilon is not None:
            accepted = (
                f"this worker accepts epsilon {self.max_epsilon:g} and delta {self.max_delta:g} at most"
            )
            if study.epsilon is None:
                raise InputError(f"plan refused: it has no epsilon, and {accepted}")
            if not (study.epsilon <= self.max_epsilon and study.delta <= self.max_delta):
                asked = f"epsilon {study.epsilon:g} and delta {study.delta:g}"
                raise InputError(f"plan refused: it has {asked}, and {accepted}")
        self.check_columns([factor.column for factor in plan.formula.factors])

    def check_columns(self, columns: Collection[str]) -> None:
        if self.columns is not None and (others := sorted(set(columns) - set(self.columns))):
            listed = ", ".join(map(repr, others))
            raise InputError(f"plan refused: it reads {listed}, which this worker does not allow")
