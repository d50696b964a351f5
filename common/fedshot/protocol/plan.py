"""The frozen, public data from which a worker encodes. It travels as JSON: see docs/protocol.md."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType, field

from fedshot import limits
from fedshot.arrays import Bools, Floats, Words
from fedshot.errors import InputError
from fedshot.models import Model, find_family
from fedshot.models.coordinates import Coordinates
from fedshot.models.objective import Objective
from fedshot.models.quadratic import Quadratic
from fedshot.models.rows import Batch
from fedshot.protocol.noise import Noise
from fedshot.study import Positive, Study
from fedshot.study.terms import ExpandedFormula
from fedshot.system.files import read_at_most

PLAN_VERSION = 1


class _Versioned(Struct):
    version: int


class Plan(Struct, frozen=True, kw_only=True, dict=True, forbid_unknown_fields=True):
    version: int = PLAN_VERSION
    study: Study
    formula: ExpandedFormula = field(name="model")
    origin: list[float]  # these three are the standardised coordinates
    basis: list[list[float]]
    unit: Positive
    method: str  # never "auto"
    bits: Annotated[int, Meta(ge=1, le=limits.MAX_BITS)]
    reason: str = ""  # why `auto` chose the method
    settings: dict[str, Any] = {}  # the constants of the statistic, the uplink and the schedule
    wave: Annotated[int, Meta(ge=0, lt=limits.MAX_PLANS)] = 0
    admit: Annotated[float, Meta(gt=0, le=1)] = 1.0  # workers whose turn is below this may answer
    # Left out of the first round's plans, which workers that know nothing of rounds can then read.
    stated_round: Annotated[int, Meta(ge=2, le=10**9)] | UnsetType = field(default=UNSET, name="round")

    def __post_init__(self) -> None:
        d = len(self.formula.terms)
        if len(self.origin) != d or len(self.basis) != d or any(len(row) != d for row in self.basis):
            raise ValueError("origin and basis must have one entry for each term")

    @classmethod
    def from_bytes(cls, data: bytes) -> "Plan":
        if len(data) > limits.MAX_PLAN_BYTES:
            raise InputError(f"the plan has {len(data)} bytes; the limit is {limits.MAX_PLAN_BYTES}")
        try:
            version = msgspec.json.decode(data, type=_Versioned).version
            if version != PLAN_VERSION:
                raise ValueError(f"it has version {version}, and this fedshot reads {PLAN_VERSION}")
            plan = msgspec.json.decode(data, type=cls)
        except (ValueError, RecursionError) as error:
            raise InputError(f"not a valid plan: {error}") from None
        plan.__dict__["data"] = data  # the fingerprint is of the bytes as received
        return plan

    @classmethod
    def from_file(cls, path: str | Path) -> "Plan":
        try:
            return cls.from_bytes(read_at_most(Path(path), limits.MAX_PLAN_BYTES))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def changed(self, **fields: Any) -> "Plan":
        return msgspec.structs.replace(self, **fields)

    @cached_property
    def data(self) -> bytes:
        return msgspec.json.encode(self)

    @cached_property
    def fingerprint(self) -> int:
        """The first 8 bytes of the plan's SHA-256, big-endian."""
        return int.from_bytes(hashlib.sha256(self.data).digest()[:8])

    @property
    def d(self) -> int:
        """The number of coefficients."""
        return len(self.origin)

    @property
    def round(self) -> int:
        return 1 if self.stated_round is UNSET else self.stated_round

    @property
    def has_waves(self) -> bool:
        """Whether this plan is one of several."""
        return self.admit < 1 or self.wave > 0

    @cached_property
    def model(self) -> Model:
        family, threshold = find_family(self.study.family), self.study.threshold
        if unread := self.formula.roles.keys() - family.roles:
            raise InputError(f"the {self.study.family} family takes no {unread.pop()}")
        return family() if threshold is None else family(threshold=threshold / self.unit)

    @cached_property
    def names(self) -> list[str]:
        """Of the coefficients."""
        return self.model.parameters(self.formula.names)

    @cached_property
    def coordinates(self) -> Coordinates:
        return Coordinates(origin=np.array(self.origin), basis=np.array(self.basis), unit=self.unit)

    @cached_property
    def penalty(self) -> Quadratic:
        """The ridge penalty of one row, in φ. It is public, so the aggregator adds it for no bits."""
        return self.coordinates.ridge_penalty(self.study.ridge * np.logical_not(self.formula.is_intercept))

    def objective(self, batch: Batch) -> Objective:
        return self.model.objective(self.coordinates.standardise(batch))

    def vector(self, values: list[float], positive: bool = False) -> Floats:
        """A setting that must have one number for each coefficient."""
        if len(values) != self.d or (positive and min(values) <= 0):
            raise ValueError(f"a setting needs {self.d} {'positive ' * positive}numbers")
        return np.array(values)

    def matrix(self, rows: list[list[float]]) -> Floats:
        if len(rows) != self.d:
            raise ValueError(f"a setting needs {self.d} rows")
        return np.array([self.vector(row) for row in rows])

    def named(self, values: Floats) -> dict[str, float]:
        return dict(zip(self.names, values.tolist(), strict=True))

    def coefficients(self, point: Floats) -> dict[str, float]:
        """A point φ in the table's units, by name."""
        return self.named(self.coordinates.coefficients(point))

    def noise(self, keys: Words) -> Noise:
        """The public noise of the workers with these keys."""
        return Noise.seeded(self.study.seed, keys)

    def admits(self, keys: Words) -> Bools:
        """Which workers may answer this plan. The others wait for a later one."""
        return self.noise(keys).turns() < self.admit
