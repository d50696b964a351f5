"""The frozen, public data from which a worker encodes. It travels as JSON."""

import hashlib
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from fedshot import limits
from fedshot.arrays import Bools, Floats, Words
from fedshot.errors import InputError
from fedshot.models.coordinates import Frame
from fedshot.models.losses import find_loss
from fedshot.protocol.noise import Noise
from fedshot.study import Positive, Study
from fedshot.study.terms import Model

PLAN_VERSION = 1


class _Versioned(Struct):
    version: int


class Plan(Struct, frozen=True, kw_only=True, dict=True, forbid_unknown_fields=True):
    version: int = PLAN_VERSION
    study: Study
    model: Model
    origin: list[float]  # these three define the frame
    basis: list[list[float]]
    unit: Positive
    method: str  # never "auto"
    bits: Annotated[int, Meta(ge=1, le=limits.MAX_BITS)]
    reason: str = ""  # why `auto` chose the method
    settings: dict[str, Any] = {}  # the method's own constants
    wave: Annotated[int, Meta(ge=0, lt=limits.MAX_PLANS)] = 0
    admit: Annotated[float, Meta(gt=0, le=1)] = 1.0  # workers whose turn is below this may answer

    def __post_init__(self) -> None:
        d = len(self.model.terms)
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

    @cached_property
    def data(self) -> bytes:
        return msgspec.json.encode(self)

    @cached_property
    def fingerprint(self) -> int:
        """The first 8 bytes of the plan's SHA-256, big-endian."""
        return int.from_bytes(hashlib.sha256(self.data).digest()[:8])

    @cached_property
    def frame(self) -> Frame:
        family, threshold = find_loss(self.study.family), self.study.threshold
        loss = family() if threshold is None else family(threshold / self.unit)
        ridge = self.study.ridge * np.array([bool(term.factors) for term in self.model.terms])
        return Frame(loss, np.array(self.origin), np.array(self.basis), self.unit, ridge)

    def vector(self, values: list[float], positive: bool = False) -> Floats:
        """A setting that must have one number for each coefficient."""
        if len(values) != self.frame.d or (positive and min(values) <= 0):
            raise ValueError(f"a setting needs {self.frame.d} {'positive ' * positive}numbers")
        return np.array(values)

    def matrix(self, rows: list[list[float]]) -> Floats:
        if len(rows) != self.frame.d:
            raise ValueError(f"a setting needs {self.frame.d} rows")
        return np.array([self.vector(row) for row in rows])

    def named(self, values: Floats) -> dict[str, float]:
        return dict(zip(self.model.names, values.tolist(), strict=True))

    def noise(self, keys: Words) -> Noise:
        """The public noise of the workers with these keys."""
        return Noise.seeded(self.study.seed, keys)

    def admits(self, keys: Words) -> Bools:
        """Which workers may answer this plan. The others wait for a later one."""
        return self.noise(keys).turns() < self.admit
