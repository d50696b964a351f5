"""The losses, by the name of their family."""

from fedshot.errors import unknown
from fedshot.models.losses.base import Loss
from fedshot.models.losses.huber import Huber
from fedshot.models.losses.linear import Linear
from fedshot.models.losses.logistic import Logistic
from fedshot.models.losses.poisson import Poisson

__all__ = ["LOSSES", "Loss", "find_loss", "register_loss"]

LOSSES: dict[str, type[Loss]] = {
    "linear": Linear,
    "logistic": Logistic,
    "poisson": Poisson,
    "huber": Huber,
}


def register_loss(family: str, loss: type[Loss]) -> None:
    """Make a loss of your own available in this process."""
    LOSSES[family] = loss


def find_loss(family: str) -> type[Loss]:
    """A registered loss, or one that an installed package offers as a `fedshot.losses` entry point."""
    if family not in LOSSES:
        from importlib.metadata import entry_points

        installed = entry_points(group="fedshot.losses")
        if family not in installed.names:
            raise unknown("family", family, [*LOSSES, *installed.names])
        register_loss(family, installed[family].load())
    return LOSSES[family]
