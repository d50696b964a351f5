"""The worker has the last word on what it answers."""

from collections.abc import Collection
from dataclasses import dataclass

from fedshot.errors import InputError
from fedshot.protocol.plan import Plan
from fedshot.study import Study


@dataclass(frozen=True)
class Consent:
    """What a worker's owner accepts. None accepts anything."""

    max_epsilon: float | None = None
    max_delta: float = 0.0  # only with max_epsilon
    columns: Collection[str] | None = None

    def check(self, plan: Plan) -> None:
        study = plan.study
        if self.max_epsilon is not None:
            if study.epsilon is None:
                raise InputError(f"plan refused: it has no epsilon, and {self._limit()}")
            if not (study.epsilon <= self.max_epsilon and study.delta <= self.max_delta):
                asked = f"epsilon {study.epsilon:g} and delta {study.delta:g}"
                raise InputError(f"plan refused: it has {asked}, and {self._limit()}")
        self.check_columns([factor.column for factor in plan.formula.factors])

    def check_total(self, study: Study, signals: int) -> None:
        """Each of a worker's signals spends the study's epsilon and delta again, counted or not."""
        if self.max_epsilon is None or study.epsilon is None:
            return
        # Rounded, so that three times 0.1 is within 0.3.
        epsilon, delta = (float(f"{signals * each:.12g}") for each in (study.epsilon, study.delta))
        if not (epsilon <= self.max_epsilon and delta <= self.max_delta):
            raise InputError(
                f"replacement refused: {signals} signals would spend epsilon {epsilon:g} and "
                f"delta {delta:g} in all, and {self._limit()}; --if-changed keep sends the saved one"
            )

    def check_columns(self, columns: Collection[str]) -> None:
        if self.columns is not None and (others := sorted(set(columns) - set(self.columns))):
            listed = ", ".join(map(repr, others))
            raise InputError(f"plan refused: it reads {listed}, which this worker does not allow")

    def _limit(self) -> str:
        return f"this worker accepts epsilon {self.max_epsilon:g} and delta {self.max_delta:g} at most"


ANYTHING = Consent()
