"""One-shot federated learning: one message of at most B bits from each worker."""

from typing import TYPE_CHECKING

from fedshot.system.lazy import lazy_getattr

if TYPE_CHECKING:
    from fedshot.api import fit, plan_study, sweep
    from fedshot.errors import FedshotError, InputError
    from fedshot.methods import build_estimator
    from fedshot.models import Loss, register_loss
    from fedshot.results.fit import Fit, UnreliableWarning
    from fedshot.results.rounds import next_plan
    from fedshot.study import Study
    from fedshot.study.draft import draft_study
    from fedshot.study.file import load_study, write_study

# Each name is imported when first used: a worker, and `fedshot --help`, need none of them.
_MODULES = {
    "FedshotError": "errors",
    "Fit": "results.fit",
    "InputError": "errors",
    "Loss": "models",
    "Study": "study",
    "UnreliableWarning": "results.fit",
    "build_estimator": "methods",
    "draft_study": "study.draft",
    "fit": "api",
    "load_study": "study.file",
    "next_plan": "results.rounds",
    "plan_study": "api",
    "register_loss": "models",
    "sweep": "api",
    "write_study": "study.file",
}
__all__ = [
    "FedshotError",
    "Fit",
    "InputError",
    "Loss",
    "Study",
    "UnreliableWarning",
    "build_estimator",
    "draft_study",
    "fit",
    "load_study",
    "next_plan",
    "plan_study",
    "register_loss",
    "sweep",
    "write_study",
]
__getattr__ = lazy_getattr(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
