"""When a wave ends, and who may answer the next.

A worker's turn is drawn from its id, so each wave is a random sample of the fleet in whatever order workers
arrive. Plans admit a growing share of the turns.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from fedshot import limits
from fedshot.protocol.estimator import Estimator, Wave, with_settings
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally
from fedshot.study import Study

SMALLEST_WAVE = 5  # so that a published centre does not give one worker away
FIRST_SHARE = 0.002  # of a fleet; the first waves are mostly spent on finding the answer
EARLY_GROWTH, GROWTH = 1.3, 1.7
EARLY = 2000  # workers; until then the centre still moves far, so waves stay small
LATE_GROWTH = 1.25  # once everyone is admitted


def smallest_wave(study: Study) -> int:
    return 1 if study.in_turn else SMALLEST_WAVE


def next_admit(study: Study, admit: float) -> float:
    workers = study.workers or 1
    grown = max(admit * (EARLY_GROWTH if admit * workers < EARLY else GROWTH), FIRST_SHARE)
    admit = max(admit + smallest_wave(study) / workers, 0 if study.has_sites else grown)
    return 1.0 if (1 - admit) * workers < smallest_wave(study) / 2 else admit


def latest_signals(waves: Sequence[Wave]) -> tuple[dict[str, Any], Tally]:
    """The latest settings that have been answered, and all answers to them, without groups."""
    settings = next(wave.plan.settings for wave in reversed(waves) if wave.tally.workers)
    return settings, Tally.merge(
        wave.tally for wave in waves if wave.plan.settings == settings
    ).without_groups()


def describe(waves: Sequence[Wave], weights: dict[int, float]) -> list[dict[str, Any]]:
    """Each centre that was answered, in the table's units. A plan that only admits more workers keeps it."""
    described: list[dict[str, Any]] = []
    answered = (wave for wave in waves if wave.tally.workers)
    for centre, alike in groupby(answered, lambda wave: wave.plan.settings["centre"]):
        plans, counts = zip(*((wave.plan, wave.tally.workers) for wave in alike), strict=True)
        weight = np.average([weights.get(plan.wave, 1.0) for plan in plans], weights=counts)
        named = plans[0].named(plans[0].frame.coefficients(np.array(centre)))
        described.append(
            {"wave": len(described), "workers": sum(counts), "weight": float(weight), "centre": named}
        )
    return described


class Scheduled(Estimator):
    informed: int  # signals behind this plan's centre

    @abstractmethod
    def recentre(self, waves: Sequence[Wave]) -> Struct:
        """The settings of a plan centred on the estimate so far."""

    def due(self, counts: Sequence[int], quiet: float) -> bool:
        study, total = self.plan.study, sum(counts)
        if self.plan.wave + 1 >= limits.MAX_PLANS:
            return False
        if self.plan.admit == 1:
            # All turns have come, but those who are late still gain from a better centre.
            grown = total >= max(self.informed * LATE_GROWTH, self.informed + smallest_wave(study))
            return grown or quiet >= study.patience
        expected = self.plan.admit * (study.workers or 1)
        # Ending on the count alone would leave out whoever arrives last, who may differ from the rest.
        full = total >= expected - 2 * expected**0.5 and total - self.informed >= smallest_wave(study)
        return quiet >= study.patience / (10 if full else 1)

    def next_plan(self, waves: Sequence[Wave]) -> Plan:
        plan, fresh = self.plan, sum(wave.tally.workers for wave in waves) - self.informed
        plan = msgspec.structs.replace(plan, wave=plan.wave + 1, admit=next_admit(plan.study, plan.admit))
        if fresh >= smallest_wave(plan.study):
            plan = with_settings(plan, self.recentre(waves))
        return Plan.from_bytes(msgspec.json.encode(plan))
