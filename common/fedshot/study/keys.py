"""What the analyst asks for. The fields are the keys of the study file."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fedshot import limits

Positive = Annotated[float, Meta(gt=0, le=1e300)]
WorkerCount = Annotated[int, Meta(ge=1, le=limits.MAX_WORKERS)]

# Below this many workers, each is a site: standard errors are robust by row, not clustered by worker.
SMALLEST_FLEET = 100


class Column(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is public about one variable: three numeric facts, or its levels."""

    range: tuple[float, float] | None = None
    centre: float | None = None
    spread: float | None = None
    levels: Annotated[tuple[str, ...], Meta(max_length=limits.MAX_LEVELS)] | None = None
    counts: tuple[int, ...] | None = None  # rows at each level; equal where not given


class Study(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    version: Literal[1] = 1

    # The model
    formula: str
    family: str = "linear"
    offset: str | None = None  # a variable such as "log(exposure)"
    ridge: Annotated[float, Meta(ge=0, le=1e300)] = 0.0  # adds ridge/2·‖θ‖² to the mean loss
    threshold: Positive | None = None  # Huber's, in the response's units
    columns: dict[str, Column] = {}  # by variable: "distance", "log(price)", "origin"

    # The workers
    workers: WorkerCount | None = None
    sites: tuple[str, ...] | None = None  # the ids that are expected; any other is refused
    worker_column: str | None = None
    mean_rows: Annotated[float, Meta(ge=1, le=limits.MAX_ROWS)] = 1.0
    max_rows: Annotated[int, Meta(ge=1, le=limits.MAX_ROWS)] | None = None

    # The method
    method: str = "auto"
    bits: Annotated[int, Meta(ge=1, le=limits.MAX_BITS)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**53)] = 0  # of the public noise
    radius: Positive | None = None  # of the search box, in standardised units
    box: tuple[float, float] | None = None  # or one interval for every coefficient, in the table's units
    refine: bool = True
    constants: Literal["practical", "paper"] = "practical"
    downlink: bool = True
    in_turn: bool = False  # allow waves of a single site
    patience: Positive = 2.0  # seconds without a signal after which a wave ends

    # Trust
    epsilon: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    delta: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    faulty: Annotated[float, Meta(ge=0, le=0.2)] = 0.0  # expected share of faulty workers
    keep_signals: bool = False

    # The end
    close_after: WorkerCount | None = None
    deadline: Annotated[datetime, Meta(tz=True)] | None = None

    @property
    def has_sites(self) -> bool:
        return self.workers is not None and self.workers < SMALLEST_FLEET

    @property
    def most_rows(self) -> int:
        """The most rows that one worker is expected to hold."""
        return max(self.max_rows or 1, round(self.mean_rows))
