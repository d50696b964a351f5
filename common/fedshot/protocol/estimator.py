"""A method's parts put together for one plan, and the signals that answer that plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

import msgspec

from fedshot.arrays import Payloads
from fedshot.errors import InputError
from fedshot.models.rows import Abstention
from fedshot.protocol.bits import Layout
from fedshot.protocol.plan import Plan
from fedshot.protocol.statistic import Statistic
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import Tally
from fedshot.protocol.uplink import Uplink


def always(draft: Plan) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Method:
    """A row of `fedshot.methods.METHODS`."""

    name: str  # the study's `method`
    form: str | None = None  # tells the rows of one name apart
    suits: Callable[[Plan], bool] = always  # of those rows, a study gets the first that suits it
    statistic: str  # its file in methods/ and its class; imported on first use, since a worker needs only one
    in_waves: bool = False  # whether `fedshot.protocol.schedule` moves its centre from plan to plan

    def statistic_class(self) -> type[Statistic]:
        module, name = self.statistic.rsplit(".", 1)
        found: type[Statistic] = getattr(import_module(f"fedshot.methods.{module}"), name)
        return found


class _CommonSettings(msgspec.Struct):
    """The settings that belong to neither the statistic nor the uplink."""

    form: str | None = None
    informed: int = 0  # the signals behind the plan's centre


class Estimator:
    """A plan with its statistic and its uplink, whose signals are sure to fit the budget."""

    def __init__(self, plan: Plan, method: Method, uplink: type[Uplink]) -> None:
        self.plan, self.method = plan, method
        try:
            common = msgspec.convert(plan.settings, _CommonSettings)
            self.statistic = method.statistic_class()(plan)
            self.uplink = uplink(plan, self.statistic.blocks)
        except ValueError as error:
            raise InputError(f"not a valid plan: {error}") from None
        self.informed = common.informed
        known = {
            *common.__struct_fields__,
            *self.statistic.settings.__struct_encode_fields__,
            *self.uplink.keys,
        }
        if unknown := plan.settings.keys() - known:
            raise InputError(f"not a valid plan: it has the unknown setting {min(unknown)!r}")
        if not 1 <= self.layout.bits <= plan.bits:
            raise InputError(f"the plan asks for {self.layout.bits} bits, and its budget is {plan.bits}")

    @property
    def layout(self) -> Layout:
        return self.uplink.layout

    @cached_property
    def abstentions(self) -> dict[Abstention, Payloads]:
        """The (bytes,) payload for each reason not to answer. There are none if no codes are spare."""
        codes = self.uplink.spare_codes()
        return {} if codes is None else dict(zip(Abstention, self.layout.pack(codes), strict=True))

    def for_plan(self, plan: Plan) -> "Estimator":
        """The same parts under a later plan, exactly as a worker will read it."""
        return _from_bytes(plan.data, self.method, type(self.uplink))

    def gradient_field(self, tally: Tally) -> Any:
        """Every node that MRE-C reconstructed, as a `GradientField`. No other method has one."""
        if not hasattr(self.statistic, "gradient_field"):
            raise InputError(f"{self.method.name} reconstructs no gradient field")
        return self.statistic.gradient_field(tally)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process builds its own from the plan's bytes."""
        return _from_bytes, (self.plan.data, self.method, type(self.uplink))


def _from_bytes(data: bytes, method: Method, uplink: type[Uplink]) -> Estimator:
    return Estimator(Plan.from_bytes(data), method, uplink)


@dataclass(frozen=True, eq=False)
class Wave:
    """A plan, and the tally of the signals that answer it."""

    estimator: Estimator
    tally: Tally

    @property
    def plan(self) -> Plan:
        return self.estimator.plan

    @property
    def workers(self) -> int:
        return self.tally.workers

    def sums(self, *names: str, by_group: bool = True) -> Sums:
        """Of these blocks, or by default of all. Without groups there is less to compute."""
        uplink, tally = self.estimator.uplink, self.tally if by_group else self.tally.without_groups()
        return uplink.sums(tally, names or [block.name for block in uplink.blocks])
