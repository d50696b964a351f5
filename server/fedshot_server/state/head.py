"""The one small record that says where a study stands. Every transaction starts by reading it."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct, structs

from fedshot import limits
from fedshot.study import Study


class Terms(Struct, frozen=True, kw_only=True):
    """The study's keys that no signal depends on, and that may therefore change while it runs.

    The plans keep the values that were first served, since workers know a study by all of its keys.
    """

    deadline: datetime | None
    patience: float
    close_after: int | None
    keep_signals: bool

    @classmethod
    def of(cls, study: Study) -> "Terms":
        return cls(**{key: getattr(study, key) for key in cls.__struct_fields__})

    @property
    def past_deadline(self) -> bool:
        return self.deadline is not None and datetime.now(UTC) >= self.deadline


class Stage(StrEnum):
    OPEN = "open"  # it takes signals, for as long as its terms leave room
    HELD = "held"  # its terms have ended it, but it keeps its signals and can open again
    CLOSING = "closing"  # the operator has ended it, and its result is being decoded
    FROZEN = "frozen"  # its result is final


class Head(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    run: int  # random: tells this state from another of the same study
    terms: Terms
    counts: tuple[int, ...] = (0,)  # the workers counted under each plan
    logged: int = 0  # the length of the log, in which a withdrawn signal keeps its place
    stage: Stage = Stage.OPEN
    forced: bool = False  # whether the closing may freeze a result that is not reliable
    erased: bool = False  # whether the log has lost its payloads, and holds only ids
    changes: int = 0  # of this head: a store in which it falls has lost data
    revision: int = 0  # rises when something is taken out of the log, which must then be read anew
    scrubbed: int = 0  # the revision up to which the database's files hold no trace of that

    def changed(self, **fields: Any) -> "Head":
        return structs.replace(self, changes=self.changes + 1, **fields)

    def reopened(self) -> "Head":
        """A held study opens again once its terms leave room."""
        return self.changed(stage=Stage.OPEN) if self.stage is Stage.HELD and self.room_by_terms else self

    @property
    def workers(self) -> int:
        return sum(self.counts)

    @property
    def room_by_terms(self) -> int:
        most = self.terms.close_after or limits.MAX_WORKERS
        return 0 if self.terms.past_deadline else max(0, most - self.workers)

    @property
    def room(self) -> int:
        """How many more workers may be counted."""
        return self.room_by_terms if self.stage is Stage.OPEN else 0

    @property
    def closed(self) -> bool:
        return not self.room
