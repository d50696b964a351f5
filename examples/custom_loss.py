"""A loss of your own: gamma regression with a log link, for positive and skewed amounts.

A plan names its loss and carries no code, so the class must be installed on the aggregator and on every
worker. Call `register_loss` in each process or, for the `fedshot` command, declare it in your package:

    [project.entry-points."fedshot.losses"]
    gamma = "my_package:Gamma"

Run with `python examples/custom_loss.py`.
"""

import numpy as np

import fedshot
from fedshot.arrays import Floats


class Gamma(fedshot.Loss):
    """The negative log-likelihood of an amount y whose mean is exp(eta). It is convex in eta."""

    radius = 1.0

    def value(self, eta: Floats, y: Floats) -> Floats:
        return y * np.exp(-eta) + eta

    def slope(self, eta: Floats, y: Floats) -> Floats:
        return 1 - y * np.exp(-eta)

    def curvature(self, eta: Floats, y: Floats) -> Floats:
        return y * np.exp(-eta)

    def bad_labels(self, y: Floats) -> str | None:
        return None if (y > 0).all() else "above zero"

    def link(self, mean: float) -> float:
        return float(np.log(mean))


fedshot.register_loss("gamma", Gamma)

# Made-up repair costs of 20,000 machines, whose mean is exp(5 + 0.1·age + 0.4·outdoors).
rng = np.random.default_rng(0)
age, outdoors = rng.uniform(0, 10, 20_000), rng.integers(0, 2, 20_000)
cost = rng.gamma(3, np.exp(5 + 0.1 * age + 0.4 * outdoors) / 3)

fit = fedshot.fit("cost ~ age + outdoors", {"cost": cost, "age": age, "outdoors": outdoors}, family="gamma")
print(fit.summary())
