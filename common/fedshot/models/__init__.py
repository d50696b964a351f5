"""What is minimised. A `Model` turns a worker's rows into an `Objective`, and `newton` minimises it.

Nothing here knows of bits, plans or studies.
"""

from fedshot.errors import unknown
from fedshot.models.loss import Loss
from fedshot.models.losses.huber import Huber
from fedshot.models.losses.linear import Linear
from fedshot.models.losses.logistic import Logistic
from fedshot.models.losses.poisson import Poisson
from fedshot.models.model import Model

__all__ = ["FAMILIES", "Loss", "Model", "find_family", "register_loss"]

# By the study's `family`.
FAMILIES: dict[str, type[Model]] = {
    "linear": Linear,
    "logistic": Logistic,
    "poisson": Poisson,
    "huber": Huber,
}


def register_loss(family: str, loss: type[Model]) -> None:
    """Make a loss of your own available in this process."""
    FAMILIES[family] = loss


def find_family(family: str) -> type[Model]:
    """A registered model, or one that an installed package offers as a `fedshot.losses` entry point."""
    if family not in FAMILIES:
        from importlib.metadata import entry_points

        installed = entry_points(group="fedshot.losses")
        if family not in installed.names:
            raise unknown("family", family, [*FAMILIES, *installed.names])
        register_loss(family, installed[family].load())
    return FAMILIES[family]
