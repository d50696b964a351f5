"""The forms that a signal of `surrogate` or `waves` can take. The study decides which."""

from abc import abstractmethod
from typing import ClassVar

from fedshot.errors import unknown
from fedshot.methods import load_estimator
from fedshot.protocol.estimator import Estimator
from fedshot.protocol.plan import Plan

FLEET_BITS = 64  # for each coefficient: the most that a fleet's default budget should be


class WithForms(Estimator):
    """A method that hands all its work to one of its forms."""

    forms: ClassVar[dict[str, str]]
    private = True

    @classmethod
    @abstractmethod
    def choose(cls, draft: Plan) -> str: ...

    @classmethod
    def form(cls, name: str) -> type[Estimator]:
        if name not in cls.forms:
            raise unknown("form", name, cls.forms)
        return load_estimator(f"forms.{cls.forms[name]}")

    @classmethod
    def build(cls, plan: Plan) -> Estimator:
        return cls.form(str(plan.settings.get("form")))(plan)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return cls.form(cls.choose(draft)).default_bits(draft)

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        return cls.form(cls.choose(draft)).design(draft)
