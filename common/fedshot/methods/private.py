"""A signal for local privacy: the worker's gradient and curvature at the plan's centre, within fixed bounds.

Privacy noise grows with the range of an entry, so ranges must be narrow. Cutting a gradient off would bias
it. Instead, rows with extreme columns get less weight, as in Mallows's robust regression. The weight depends
on no label, so it leaves the answer of a correct model where it is. `wave_fit` turns the sums into an
estimate.
"""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from msgspec import Struct, field

from fedshot.errors import InputError
from fedshot.methods.wave_fit import Estimate, ExpansionAtCentre
from fedshot.methods.wave_weights import WaveQuadratic
from fedshot.models.objective import Expansion, Objective
from fedshot.models.quadratic import noise_floor
from fedshot.protocol.blocks import Magnitude, Measurements, Vector
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.solution import Finding
from fedshot.protocol.statistic import Choices, Start
from fedshot.protocol.sums import Sums
from fedshot.protocol.triangles import symmetric, triangle_entries, triangle_indices
from fedshot.protocol.typical import largest_residual, typical_curvature, z_spreads
from fedshot.protocol.uplink import Uplink
from fedshot.study import Positive

MOST_COEFFICIENTS = 32
DEFAULT_BITS = 32  # more than the best signal needs at any usual epsilon

# The protocol fixes the next three. The block "size" is log₂ of the gradient's entries over their bound, less
# the usual value and divided by the range. It lets the next plan's bound fit the gradients.
USUAL_SIZE, SIZE_RANGE = -3.5, 4.0
# Where the curvature has no limit, a row with more than this many typical ones gets less weight.
HEAVY_ROW = 2.0

# The tuned ones. The slow tests in tests/uplinks/test_privacy.py measure their error and coverage.
# A row has full weight while its columns are within so many spreads. Less means less noise, but a fit that is
# further from the pooled one if the model is wrong. They would also move a ridge fit.
FULL_WEIGHT, FULL_WEIGHT_WITH_RIDGE = 1.5, 4.0
# Slopes are bounded at so many spreads in a fleet of 10⁵. Less means less noise, and more bias from clipping.
SLOPE_SPREADS = 3.5
# Shares of the signals. In waves the curvature only steers, so it gets just enough reports to know each
# eigenvalue to about a tenth. With one plan it multiplies the whole way from the origin to the answer.
CURVATURE_REPORTS, ONE_PLAN_CURVATURE_SHARE, SIZE_SHARE = 2000, 0.4, 0.04


class Settings(Struct, frozen=True, kw_only=True):
    centre: list[float]
    spreads: list[float]  # of z's columns
    full_weight: Positive
    row_curvature: Positive  # of a typical row
    gradient_bound: Positive = field(name="gradient_reach")
    curvature_bound: Positive = field(name="curvature_reach")


class BoundedExpansion(ExpansionAtCentre):
    settings: Settings
    clips_honest_workers = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        if plan.d > MOST_COEFFICIENTS:
            raise InputError(
                f"`epsilon` is limited to {MOST_COEFFICIENTS} coefficients; this model has {plan.d}"
            )
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        self.centre, self.spreads = plan.vector(settings.centre), plan.vector(settings.spreads, positive=True)
        self.blocks = [
            Vector(name=name, key="sampler", entries=entries, fewest_bits=entries)
            for name, entries in _entries(plan).items()
        ]
        message = (
            f"workers count equally, and rows with a column past {settings.full_weight:g} spreads less; "
            "where the model is not exactly right, this estimates a weighted fit and not the pooled one"
        )
        self.caveats = [Finding("weighted", message, fatal=False)]

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return DEFAULT_BITS

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        study, entries, row_curvature = draft.study, _entries(draft), typical_curvature(draft)
        full_weight = FULL_WEIGHT_WITH_RIDGE if study.ridge else FULL_WEIGHT
        largest_curvature = draft.model.largest_curvature or HEAVY_ROW * row_curvature
        # A mean of several rows stays well inside the bound on one: near the typical row's 0.4 of it.
        share_of_bound = min(1, 0.4 + study.mean_rows**-0.5)
        settings = Settings(
            centre=[0.0] * draft.d,
            spreads=z_spreads(draft).tolist(),
            full_weight=full_weight,
            row_curvature=row_curvature,
            gradient_bound=full_weight * _slope_bound(draft),
            curvature_bound=full_weight**2 * largest_curvature * share_of_bound,
        )
        curvature_share = ONE_PLAN_CURVATURE_SHARE
        if draft.has_waves or draft.round > 1:
            reports = CURVATURE_REPORTS * uplink.entry_variance(draft) * draft.d * entries["curvature"]
            curvature_share = float(np.clip(reports / (study.workers or 1), 0.05, 0.5))
        shares = {
            "gradient": 1 - curvature_share - SIZE_SHARE,
            "curvature": curvature_share,
            "size": SIZE_SHARE,
        }
        magnitudes = {
            name: Magnitude(smallest=1, largest=1, importance=shares[name] / entries[name]) for name in shares
        }
        return Choices(settings, magnitudes)

    @classmethod
    def choose_at(cls, draft: Plan, uplink: type[Uplink], start: Start) -> Choices:
        first = cls.choose(draft, uplink)
        return first._replace(settings=msgspec.structs.replace(first.settings, centre=start.point.tolist()))

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        expansion = self._down_weighted(objective.expand(self.centre, np.diag(1 / self.spreads)))
        gradient = expansion.gradient / (objective.rows * self.settings.gradient_bound)
        factor = expansion.curvature_factor(weight=1 / (objective.rows * self.settings.curvature_bound))
        rows, columns = triangle_indices(objective.d)
        curvature = (factor.mT @ factor)[:, rows, columns]
        log_size = np.log2((gradient**2).mean(axis=1, keepdims=True) + 1e-30) / 2
        # Only a clipped gradient biases the answer, so the other two are clipped here and never reported.
        return {
            "gradient": gradient,
            "curvature": np.clip(curvature, -1, 1),
            "size": np.clip((log_size - USUAL_SIZE) / SIZE_RANGE, -1, 1),
        }

    def _down_weighted(self, expansion: Expansion) -> Expansion:
        weights = 1 / np.maximum((expansion.directions**2).max(axis=2) / self.settings.full_weight**2, 1)
        if self.plan.model.largest_curvature is None:  # counts vary more where they are larger
            weights /= np.maximum(expansion.curvatures / (HEAVY_ROW * self.settings.row_curvature), 1)
        return replace(
            expansion, slopes=expansion.slopes * weights, curvatures=expansion.curvatures * weights
        )

    def quadratic(self, sums: Sums) -> WaveQuadratic:
        settings, penalty, sizes = self.settings, self.plan.penalty, sums.group_sizes
        gradient_units = settings.gradient_bound * self.spreads
        curvature_units = settings.curvature_bound * np.outer(self.spreads, self.spreads)
        curvatures = symmetric(sums["curvature"], self.plan.d) * curvature_units
        gradient_variance = sums.variances["gradient"].mean() * settings.gradient_bound**2
        curvature_variance = sums.variances["curvature"].mean() * settings.curvature_bound**2
        return WaveQuadratic(
            centre=self.centre,
            workers=sums.workers,
            groups=sums.groups,
            gradients=sums["gradient"] * gradient_units + np.outer(sizes, penalty.gradient(self.centre)),
            curvatures=curvatures + np.multiply.outer(sizes, penalty.curvature),
            # The privacy noise outweighs the rows' own scatter.
            worker_dispersion=gradient_variance / (sums.workers * settings.row_curvature),
            gradient_noise=np.diag(sums.variances["gradient"] * gradient_units**2),
            curvature_variance=curvature_variance / (sums.workers * settings.row_curvature**2),
            curvature_floor=noise_floor(self.plan.d, curvature_variance) * self.spreads.max() ** 2,
            clipped=sums.clipped["gradient"],
            clipped_std_error=sums.clipped_std_error,
        )

    def settings_at(self, estimate: Estimate, latest: Sequence[Wave]) -> Settings:
        plan, full_weight = self.plan, self.settings.full_weight
        bound = msgspec.convert(latest[-1].plan.settings, Settings).gradient_bound * 2 ** _doublings(latest)
        # Slopes of counts and yes/no outcomes are skewed, so clipping would bias them.
        if not plan.model.scaled:
            bound = max(bound, full_weight * _slope_bound(plan) * min(1, 2 / plan.study.mean_rows**0.5))
        bound = min(bound, full_weight * (plan.model.largest_slope or np.inf))
        return msgspec.structs.replace(self.settings, centre=estimate.centre.tolist(), gradient_bound=bound)


def _entries(plan: Plan) -> dict[str, int]:
    return {"gradient": plan.d, "curvature": triangle_entries(plan.d), "size": 1}


def _doublings(waves: Sequence[Wave]) -> float:
    """How far the gradients are from their usual size: a posterior mean, under a prior of ±1 doubling."""
    parts = [wave.sums("size", by_group=False) for wave in waves]
    workers = sum(own.workers for own in parts)
    observed = SIZE_RANGE * sum(own["size"].sum() for own in parts) / workers
    variance = SIZE_RANGE**2 * sum(own.variances["size"].sum() for own in parts) / workers**2
    return float(np.clip(observed / (1 + variance), -2, 2))


def _slope_bound(plan: Plan) -> float:
    """A size that few rows' slopes pass."""
    if plan.model.largest_slope:
        return plan.model.largest_slope
    # A larger fleet would show a smaller bias. For tails as heavy as a t's with 4 degrees of freedom,
    # clipping at s spreads biases by s⁻³, which stays below the error m^-1/2 if s grows about as m^0.15.
    spreads: float = SLOPE_SPREADS * max(1, (plan.study.workers or 1e6) / 1e5) ** 0.15
    if plan.model.scaled:
        return min(spreads, largest_residual(plan))
    # A likelihood's slope has the curvature as its variance. The 1 leaves room for a rare event.
    # Counts whose declared spread is far larger than that are taken to leave half of it unexplained.
    declared = plan.study.columns[plan.formula.response.variable].spread or 0
    return float(spreads * max((HEAVY_ROW * typical_curvature(plan)) ** 0.5, declared / 2) + 1)
