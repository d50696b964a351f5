"""The mean of the workers' own fits: AVGM of Zhang, Duchi and Wainwright (2012), the paper's baseline.

A fit on n rows has a bias of order 1/n, which no number of workers averages away.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats
from fedshot.methods.budget import FINE_BITS
from fedshot.methods.own_fits import own_fits, typical_fit
from fedshot.models.objective import Objective
from fedshot.protocol.blocks import Magnitude, Measurements, Vector
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Finding, GroupScores, Solution
from fedshot.protocol.statistic import Choices, Statistic
from fedshot.protocol.typical import typical_curvature, vague_columns, z_spreads
from fedshot.protocol.uplink import Uplink

# Workers are taken to differ if their fits vary this many times as much as the declared columns predict.
# That prediction is rough, so a lower limit would flag workers who are alike.
WIDEST_SCATTER = 3.0
HIDDEN = 100.0  # with rounding of so many times that variance, even workers who differ much look alike


class Settings(Struct, frozen=True):
    """There are none."""


class OwnFit(Statistic):
    most_bits_each: int | None = None  # coefficient

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = Settings()
        most_bits = self.most_bits_each and self.most_bits_each * plan.d
        self.blocks = [
            Vector(name="fit", key="channel", entries=plan.d, fewest_bits=plan.d, most_bits=most_bits)
        ]

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return (cls.most_bits_each or FINE_BITS) * draft.d

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        return Choices(Settings(), {"fit": Magnitude(smallest=1, largest=1, bounded=True)})

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        return {"fit": own_fits(objective, self.plan.penalty)}

    def solve(self, waves: Sequence[Wave]) -> Solution:
        """The mean minimises the sum of equal quadratics around the workers' fits. No signal shows their
        curvature, so it is the one that the study declares. The standard errors do not depend on it.
        """
        sums, mean_rows = waves[0].sums(), self.plan.study.mean_rows
        point = sums.total("fit") / sums.workers
        residuals = np.outer(sums.group_sizes, point) - sums["fit"]
        typical = typical_fit(self.plan, mean_rows)
        worker_curvature = typical.curvature * mean_rows
        variances = np.diag(GroupScores(residuals).covariance) / sums.workers
        like_variances = typical.spread**2 + sums.variances["fit"] / sums.workers
        # A fit is off by t in eta, and so is biased by up to the loss's third derivative times t².
        spreads, own_variances = z_spreads(self.plan), variances - sums.variances["fit"] / sums.workers
        bias = (
            self.plan.model.third_derivative_ratio(typical_curvature(self.plan))
            * np.maximum(own_variances, typical.spread**2)
            @ spreads**2
        )
        in_gradient = sums.workers * worker_curvature * (bias / spreads)
        return Solution(
            point=np.clip(point, -1, 1),
            confined=True,
            rows=sums.workers * mean_rows,
            curvature=sums.workers * worker_curvature,
            scores=GroupScores(residuals @ worker_curvature),
            added_noise=(worker_curvature * sums.variances["fit"]) @ worker_curvature,
            approximation=in_gradient @ in_gradient.T,
            caveats=self._local_bias(
                std_errors=np.sqrt(variances / sums.workers),
                farthest_fits=np.abs(point) + 2 * typical.spread,
                scatter=variances / like_variances,
                is_hidden=bool((like_variances > HIDDEN * typical.spread**2).all()),
            ),
        )

    def _local_bias(
        self, *, std_errors: Floats, farthest_fits: Floats, scatter: Floats, is_hidden: bool
    ) -> list[Finding]:
        """No signal shows this bias, so the study must rule it out."""
        n = self.plan.study.mean_rows
        if self.plan.d / n > std_errors.min():
            cause = f"a worker's own fit on {n:.3g} row(s) has a bias that no number of workers averages away"
        elif vague_columns(self.plan.study):
            cause = "ranges alone do not show whether workers' own fits are cut off, or differ"
        elif farthest_fits.max() > 1:
            cause = "workers' own fits are cut off at the edge of the search box, which biases their mean"
        elif scatter.max() > WIDEST_SCATTER:
            cause = "the workers differ, so the mean of their own fits is not the pooled fit"
        elif is_hidden:
            cause = (
                "rounding hides whether the workers differ, and if they do, their mean is not the pooled fit"
            )
        else:
            return []
        return [Finding("local-bias", f'{cause}; use method "auto"')]


class OneBit(OwnFit):
    """Theorem 6 of the paper: bit j is 1 with probability (1 + θⱼ)/2, which is unbiased rounding to one bit.

    The error is O(n^-1/2 + m^-1/2).
    """

    most_bits_each = 1
