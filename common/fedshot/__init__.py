"""One-shot federated learning: one message of at most B bits from each worker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedshot.api import fit, plan_study
    from fedshot.budgets import sweep
    from fedshot.draft import draft_study
    from fedshot.errors import FedshotError, InputError
    from fedshot.fitted import Fit, UnreliableWarning
    from fedshot.losses import Loss, register_loss
    from fedshot.study import Study
    from fedshot.study_file import load_study, write_study

# Each name is imported when first used: a worker, and `fedshot --help`, need none of them.
_MODULES = {
    "FedshotError": "errors",
    "Fit": "fitted",
    "InputError": "errors",
    "Loss": "losses",
    "Study": "study",
    "UnreliableWarning": "fitted",
    "draft_study": "draft",
    "fit": "api",
    "load_study": "study_file",
    "plan_study": "api",
    "register_loss": "losses",
    "sweep": "budgets",
    "write_study": "study_file",
}
__all__ = [
    "FedshotError",
    "Fit",
    "InputError",
    "Loss",
    "Study",
    "UnreliableWarning",
    "draft_study",
    "fit",
    "load_study",
    "plan_study",
    "register_loss",
    "sweep",
    "write_study",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
