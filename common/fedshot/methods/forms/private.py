"""A private signal: one coarse entry of the worker's gradient or curvature at the plan's centre.

Noise grows with the range of an entry, so ranges must be narrow. Cutting a gradient off would bias it.
Instead, rows with extreme columns get less weight, which depends on no label and so leaves the answer of a
correct model where it is.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct

from fedshot.arrays import Floats, Ints
from fedshot.errors import InputError
from fedshot.inference.uncertainty import group_count
from fedshot.methods.forms.factors import factor_entries, symmetric
from fedshot.methods.forms.newton import NewtonWaves, Sums
from fedshot.methods.forms.schedule import latest_signals, next_admit
from fedshot.models.objective import Objectives
from fedshot.protocol.bits import Layout
from fedshot.protocol.estimator import Wave, with_settings
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.tally import Tally, fixed_point
from fedshot.protocol.typical import row_reach, typical_curvature, z_spreads
from fedshot.results.result import Finding
from fedshot.study import Positive
from fedshot.uplinks import Sampler

MOST_COEFFICIENTS = 32
# A row has full weight while its standardised columns are within this. Weights would move a ridge fit.
FULL_WEIGHT, FULL_WEIGHT_RIDGE = 1.5, 4.0
CURVATURE_REPORTS = 2000
SIZE_SHARE = 0.04  # of signals report how large the gradient is, so that the next plan's range fits it
USUAL_SIZE, SIZE_RANGE = -3.5, 4.0  # log₂ of a gradient's entries over their range: its aim, and ± its range
FRACTION_BITS = 24


class Settings(Struct, frozen=True, tag_field="form", tag="private", forbid_unknown_fields=True):
    centre: list[float]
    spreads: list[float]  # of z's columns
    full_weight: Positive
    row_curvature: Positive  # of a typical row
    gradient_reach: Positive
    curvature_reach: Positive
    sampler: Sampler  # of the gradient, the curvature's upper triangle and the gradient's size
    informed: int = 0


class PrivateWaves(NewtonWaves):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        d = plan.frame.d
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        if d > MOST_COEFFICIENTS or settings.sampler.entries != d + factor_entries(d, d) + 1:
            raise ValueError("the sampler does not match the number of coefficients")
        self.centre, self.spreads = plan.vector(settings.centre), plan.vector(settings.spreads, positive=True)
        self.informed = settings.informed
        self.dispersion = settings.sampler.variances[0] * settings.gradient_reach**2 / settings.row_curvature
        self.layout = Layout(settings.sampler.sizes)

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        return Sampler.ENOUGH_BITS

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        # The curvature needs only enough reports to be known to about a tenth; the gradient gets the rest.
        d, study = draft.frame.d, draft.study
        noise = Sampler.fitted(np.ones(1), draft.bits, study.epsilon or 1).variances[0]
        share = np.clip(
            CURVATURE_REPORTS * noise * d * factor_entries(d, d) / (study.workers or 1), 0.05, 0.5
        )
        return with_settings(draft, cls.first_settings(draft, share), admit=next_admit(study, 0))

    @classmethod
    def first_settings(cls, draft: Plan, curvature_share: float) -> Settings:
        study, loss, d = draft.study, draft.frame.loss, draft.frame.d
        if d > MOST_COEFFICIENTS:
            raise InputError(f"`epsilon` is limited to {MOST_COEFFICIENTS} coefficients; this model has {d}")
        assert study.epsilon is not None
        shares = [
            (1 - curvature_share - SIZE_SHARE, d),
            (curvature_share, factor_entries(d, d)),
            (SIZE_SHARE, 1),
        ]
        chances = np.concatenate([np.full(count, share / count) for share, count in shares])
        sampler = Sampler.fitted(np.ones(len(chances)), draft.bits, study.epsilon, chances)
        full, typical = FULL_WEIGHT_RIDGE if study.ridge else FULL_WEIGHT, typical_curvature(draft)
        sharpest = (
            float(loss.curvature(np.zeros(1), np.zeros(1))[0])
            if loss.steepest or loss.scaled
            else 2 * typical
        )
        reach = full * _slope_reach(draft, typical)
        # A mean of several rows stays well inside the bound on one.
        curvature_reach = full**2 * sharpest * min(1, 0.4 + study.mean_rows**-0.5)
        return Settings([0.0] * d, z_spreads(draft).tolist(), full, typical, reach, curvature_reach, sampler)

    def encode(self, objectives: Objectives, public: Noise) -> Ints:
        settings, loss, d = self.settings, objectives.loss, self.plan.frame.d
        eta, u = objectives.eta(self.centre), objectives.z / self.spreads
        curvatures = loss.curvature(eta, objectives.y)
        extreme = np.maximum((u**2).max(axis=2) / settings.full_weight**2, 1)
        if loss.steepest is None:  # counts vary more where they are larger
            extreme *= np.maximum(curvatures / (2 * settings.row_curvature), 1)
        weighted = (u / (extreme * objectives.n)[..., None]).mT
        gradients = (weighted @ loss.slope(eta, objectives.y)[..., None])[..., 0] / settings.gradient_reach
        squares = (weighted * curvatures[:, None]) @ u / settings.curvature_reach
        size = (np.log2((gradients**2).mean(axis=1) + 1e-30) / 2 - USUAL_SIZE) / SIZE_RANGE
        values = [gradients, np.clip(squares[:, *np.triu_indices(d)], -1, 1), np.clip(size, -1, 1)]
        return settings.sampler.encode(np.column_stack(values), public)

    def tally(self, codes: Ints, public: Noise) -> Tally:
        received = self.settings.sampler.decode(codes, public)
        values = np.column_stack([np.ones(len(codes)), received.clipped, received.values])
        return Tally.of(
            len(codes), public.groups(group_count(values.shape[1])), fixed_point(values, FRACTION_BITS)
        )

    def read(self, tally: Tally) -> Sums:
        settings, penalty, d = self.settings, self.plan.frame.penalty, self.plan.frame.d
        counts, clipped, gradients, triangles, _ = np.split(
            tally.sums / 2.0**FRACTION_BITS, [1, 2, d + 2, -1], axis=1
        )
        noise = settings.sampler.variances[d] * settings.curvature_reach**2
        curvatures = symmetric(triangles, d) * settings.curvature_reach * np.outer(self.spreads, self.spreads)
        return Sums(
            centre=self.centre,
            groups=tally.groups,
            workers=counts.sum(),
            gradients=gradients * settings.gradient_reach * self.spreads
            + counts * penalty.gradient(self.centre),
            curvatures=curvatures + counts[..., None] * penalty.curvature,
            clipped=clipped.sum(),
            rounding=np.zeros((d, d)),  # the noise is what the study asked for
            curvature_noise=noise / settings.row_curvature**2,
            curvature_bias=0.0,
            floor=2.5 * (d * noise * counts.sum()) ** 0.5 * self.spreads.max() ** 2,
        )

    def settings_at(
        self, centre: Floats, curvature: Floats, workers: float, waves: Sequence[Wave]
    ) -> Settings:
        settings, loss = self.settings, self.plan.frame.loss
        earlier, recent = latest_signals(waves)
        sums = recent.sums[0] / 2.0**FRACTION_BITS
        # The reports are noisy, so few of them move the range little.
        change = SIZE_RANGE * sums[-1] / (sums[0] + SIZE_RANGE**2 * settings.sampler.variances[-1])
        reach = earlier["gradient_reach"] * 2 ** float(np.clip(change, -2, 2))
        if not loss.scaled:  # these slopes are skewed, so a narrower range would bias them
            first = settings.full_weight * _slope_reach(self.plan, settings.row_curvature)
            reach = max(reach, first * min(1, (4 / self.plan.study.mean_rows) ** 0.5))
        return msgspec.structs.replace(
            settings,
            centre=centre.tolist(),
            gradient_reach=min(reach, settings.full_weight * (loss.steepest or np.inf)),
            informed=sum(wave.tally.workers for wave in waves),
        )

    def diagnose(self, curvature: Floats, floor: float, meat: Floats | None, workers: float) -> list[Finding]:
        if np.linalg.eigvalsh(curvature)[0] > floor:
            return []
        message = (
            "the privacy noise hides the curvature: too few workers for this `epsilon`, or collinear terms"
        )
        return [Finding("too-few-signals", message)]

    def remarks(self, clipped: float) -> list[Finding]:
        message = (
            f"workers count equally, and rows with a column past {self.settings.full_weight:g} spreads less; "
            "where the model is not exactly right, this estimates a weighted fit and not the pooled one"
        )
        return [Finding("weighted", message, fatal=False)]


class PrivateQuadratic(PrivateWaves):
    """Squared loss with one plan: its quadratic is the same around any centre."""

    name = "surrogate"

    @classmethod
    def design(cls, draft: Plan) -> Plan:
        return with_settings(draft, cls.first_settings(draft, 0.4))

    def due(self, counts: Sequence[int], quiet: float) -> bool:
        return False


def _slope_reach(plan: Plan, curvature: float) -> float:
    """A size that few rows' slopes pass. More workers see a smaller bias, so they get a wider range."""
    loss = plan.frame.loss
    spreads = 3.5 * max(1, (plan.study.workers or 1e6) / 1e5) ** 0.15
    if loss.scaled:
        return min(spreads, row_reach(plan)[1])
    return loss.steepest or spreads * (2 * curvature) ** 0.5 + 1
