"""The interface of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec
import numpy as np
from msgspec import Struct

from fedshot.arrays import Bools, Floats, Ints
from fedshot.errors import InputError
from fedshot.models.objective import Objectives
from fedshot.protocol.bits import Layout
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally
from fedshot.results.result import Finding


@dataclass(frozen=True)
class Wave:
    """A plan, and the tally of the signals that answer it."""

    plan: Plan
    tally: Tally
    # What a method has worked out from these two, so that each later plan need not do it again.
    memo: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)


@dataclass(frozen=True)
class Uncertainty:
    """What a method knows of its own error, in φ. It includes the noise of quantising."""

    covariance: Floats  # (d, d)
    freedom: float  # degrees of freedom, for intervals
    shifts: Floats | None = None  # (groups, d) how the point moves when one group is left out
    approximate: bool = False

    def std_errors(self, basis: Floats) -> Floats:
        """In the table's units, given the frame's basis."""
        return np.asarray(np.sqrt(np.maximum(((basis @ self.covariance) * basis).sum(axis=1), 0)))


@dataclass(frozen=True)
class Estimate:
    point: Floats  # (d,) in φ; always finite
    uncertainty: Uncertainty | None = None
    clipped: float = 0.0  # share of signals
    findings: Sequence[Finding] = ()  # those that only the method can make; `verdict` adds the others
    details: dict[str, Any] = field(default_factory=dict)  # plain JSON values, in the table's units


class Estimator(ABC):
    """A frozen object built from a plan, with pure functions over arrays.

    Plans come from the network, so building one checks the settings and raises ValueError on bad ones.
    """

    name: ClassVar[str]
    boxed: ClassVar[bool] = True  # whether the estimate must lie in the search box
    private: ClassVar[bool] = False  # whether it can decode signals that `epsilon` has disturbed
    layout: Layout

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @classmethod
    def build(cls, plan: Plan) -> "Estimator":
        """A method with several forms returns the one that the plan names."""
        return cls(plan)

    @classmethod
    @abstractmethod
    def default_bits(cls, draft: Plan) -> int:
        """[analyst] The budget for a study that gives none. The draft has no bits or settings yet."""

    @classmethod
    @abstractmethod
    def design(cls, draft: Plan) -> Plan:
        """[analyst] The first plan: the draft with its settings. Refuses a study that it cannot serve."""

    @abstractmethod
    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        """[worker] (k, fields) codes. Private noise is added later, to all fields alike."""

    def impossible(self, codes: Ints) -> Bools:
        """[aggregator] Which signals no worker would send."""
        return self.layout.impossible(codes)

    @abstractmethod
    def tally(self, codes: Ints, public: Noise) -> Tally:
        """[aggregator] The sums of at least one signal."""

    @abstractmethod
    def decode(self, waves: Sequence[Wave]) -> Estimate:
        """[aggregator] From every plan of the study, in order, with at least one signal among them."""

    def due(self, counts: Sequence[int], quiet: float) -> bool:
        """[aggregator] Whether this plan, the latest, should give way to the next.

        `counts` has the signals so far of each plan. `quiet` is the seconds since the latest signal, plan or
        first request to wait, and 0 while no worker is waiting.
        """
        return False

    def next_plan(self, waves: Sequence[Wave]) -> Plan:
        """[aggregator] The plan after this one, once it is `due`."""
        raise InputError(f"{self.name} has one plan")


def with_settings(draft: Plan, settings: Struct, **changes: Any) -> Plan:
    return msgspec.structs.replace(draft, settings=msgspec.to_builtins(settings), **changes)


def require_bits(draft: Plan, smallest: int) -> None:
    if draft.bits < smallest:
        raise InputError(
            f"bits = {draft.bits} is too small for {draft.method} with {draft.frame.d} coefficients; "
            f"the smallest that works is {smallest}"
        )
