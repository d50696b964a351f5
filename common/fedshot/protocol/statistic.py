"""The interface of a statistic: which blocks a worker measures, and how their sums become a solution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from msgspec import Struct

from fedshot.arrays import Floats, Ints
from fedshot.models.objective import Objective
from fedshot.protocol.blocks import Block, Magnitude, Measurements
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Solution
from fedshot.protocol.tally import Tally
from fedshot.protocol.uplink import Uplink

if TYPE_CHECKING:
    from fedshot.protocol.estimator import Wave


class Choices(NamedTuple):
    settings: Struct  # the statistic's own constants, which the plan will carry
    magnitudes: dict[str, Magnitude]  # by the name of each Vector and Gram


class Start(NamedTuple):
    """A centre for later workers, in φ, from what earlier ones sent."""

    point: Floats
    curvature: Floats  # (d, d) of one row
    dispersion: float  # of one row, as the scatter of the workers shows it
    move: float  # roughly how far the point may still be from the answer, in eta


class Statistic(ABC):
    """Built from a plan, and never changed. Plans come from the network, so a bad one raises ValueError."""

    # False if it asks only for an objective's `derivatives` and `expand`, as any model can give them.
    needs_additive_loss: ClassVar[bool] = True
    # True if its `tally` asks the uplink to `decode` each signal by itself.
    needs_each_signal: ClassVar[bool] = False

    settings: Struct
    blocks: Sequence[Block]

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @classmethod
    @abstractmethod
    def default_bits(cls, draft: Plan) -> int:
        """[analyst] The budget for a study that gives none. A draft is a plan without settings."""

    @classmethod
    @abstractmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        """[analyst] The constants of the first plan. The uplink can say what fits the budget."""

    @classmethod
    def choose_at(cls, draft: Plan, uplink: type[Uplink], start: Start) -> Choices:
        """[analyst] The same for a later round, if the statistic has a centre."""
        raise NotImplementedError(f"{cls.__name__} has no centre to move")

    @abstractmethod
    def measure(self, objective: Objective, public: Noise) -> Measurements:
        """[worker] Each block's values."""

    def tally(self, uplink: Uplink, codes: Ints, public: Noise) -> Tally:
        """[aggregator] Add up at least one signal. By default each block is added within each group."""
        return uplink.tally(codes, public)

    @abstractmethod
    def solve(self, waves: Sequence["Wave"]) -> Solution:
        """[aggregator] From each plan that was answered, in order. Without a schedule there is only one."""

    def recentre(self, waves: Sequence["Wave"]) -> Struct:
        """[aggregator] For a method with waves: these settings, centred on the estimate so far."""
        raise NotImplementedError(f"{type(self).__name__} has no centre to move")
