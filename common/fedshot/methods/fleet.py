"""A fleet's signal in waves: the worker's gradient and curvature at the plan's centre.

Both are whitened: they are taken in coordinates where the fleet's curvature so far is the identity. Every
entry then has about the same size and matters as much as any other, however the columns are correlated.

While the centre is rough they are not quite the derivatives there: `fedshot.models.smoothing` fits each row's
slope over the span in which the answer may lie. The base class, in `wave_fit`, turns the sums into an
estimate. It calls back to `quadratic` and `settings_at` here.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from fedshot.arrays import Floats
from fedshot.methods.budget import FINE_BITS, FLEET_BITS, SIZE_BITS
from fedshot.methods.row_count import measure_rows, rows_by_group, rows_for_ridge
from fedshot.methods.wave_fit import Estimate, ExpansionAtCentre
from fedshot.methods.wave_weights import WaveQuadratic
from fedshot.models import Model
from fedshot.models.objective import Objective, Smoothing
from fedshot.protocol.blocks import Gram, Magnitude, Measurements, Vector, integer_bits
from fedshot.protocol.estimator import Wave
from fedshot.protocol.noise import Noise
from fedshot.protocol.plan import Plan
from fedshot.protocol.statistic import Choices, Start
from fedshot.protocol.sums import Sums
from fedshot.protocol.triangles import triangle_entries
from fedshot.protocol.typical import intercept_direction, typical_curvature, z_spreads
from fedshot.protocol.uplink import Uplink
from fedshot.study import Positive

CURVATURE_STREAM = 11
FEWEST_ENTRY_BITS = 3
# An error in the gradient moves the answer itself, and one in the curvature only the last small step to it.
GRADIENT_IMPORTANCE = 4.0

# Sizes of a gradient and of a curvature's factor, in typical ones. A gross error in a real table comes near
# the largest. The guarded ones, for a study with `faulty`, bound what a random payload can do, and also clip
# honest heavy tails; tests/inference/test_bad_workers.py measures both.
SMALLEST = 0.5
LARGEST_GRADIENT, LARGEST_FACTOR = 1e5, 4e3
GUARDED_GRADIENT, GUARDED_FACTOR = 12.0, 6.0

# A direction is whitened as if it had at least this share of the strongest curvature. Otherwise a level that
# no worker has shown yet would be stretched so far that its first holder was clipped.
WEAKEST_DIRECTION = 1e-4
FASTEST_SHRINKING = 8  # of the gradient's spread, from one plan to the next
# Roughly how far full damping overstates a curvature. With 0, damped waves count in full, and Huber's fits of
# the real tables end a tenth further from the pooled ones.
DAMPED_EXCESS = 0.3
LEAST_DAMPING = 0.01  # so that a row beyond the threshold still shows some curvature


class Settings(Struct, frozen=True, kw_only=True):
    centre: list[float]
    whitening: list[list[float]]  # φ = centre + whitening·u
    spread: Positive  # of the entries of a worker's gradient in u
    # These two are explained at `Smoothing`.
    curvature_damping: Annotated[float, Meta(ge=0, le=1)] = field(default=0.0, name="caution")
    centre_variance: Annotated[float, Meta(ge=0)] = field(default=0.0, name="doubt")


class WhitenedExpansion(ExpansionAtCentre):
    needs_additive_loss = False
    settings: Settings

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.settings = settings = msgspec.convert(plan.settings, Settings)
        self.centre, self.whitening = plan.vector(settings.centre), plan.matrix(settings.whitening)
        self.clips_honest_workers = bool(plan.study.faulty)
        d, fewest_bits = plan.d, SIZE_BITS + FEWEST_ENTRY_BITS * plan.d
        self.blocks = [
            *rows_for_ridge(plan.study),
            Vector(name="gradient", key="gradient", entries=d, fewest_bits=fewest_bits),
            Gram(
                name="curvature",
                key="factor",
                stream=CURVATURE_STREAM,
                columns=d,
                d=d,
                sketchable=True,
                fewest_bits=fewest_bits,
            ),
        ]

    @classmethod
    def default_bits(cls, draft: Plan) -> int:
        d = draft.d
        entries = d + triangle_entries(d, rank=min(d, draft.study.max_rows or d))
        fine = FINE_BITS * entries + 2 * (SIZE_BITS + 1) + integer_bits(rows_for_ridge(draft.study))
        return min(FLEET_BITS * d, fine)

    @classmethod
    def choose(cls, draft: Plan, uplink: type[Uplink]) -> Choices:
        curvature, guarded = typical_curvature(draft), draft.study.faulty
        settings = Settings(
            centre=[0.0] * draft.d,
            whitening=np.diag(1 / (z_spreads(draft) * curvature**0.5)).tolist(),
            spread=1.0,
            curvature_damping=0.0 if draft.model.smooth else 1.0,
            centre_variance=curvature / draft.d,  # the null model misses a row's eta by about 1
        )
        gradient = Magnitude(
            smallest=SMALLEST,
            largest=GUARDED_GRADIENT if guarded else LARGEST_GRADIENT,
            importance=GRADIENT_IMPORTANCE,
        )
        factor = Magnitude(smallest=SMALLEST, largest=GUARDED_FACTOR if guarded else LARGEST_FACTOR)
        return Choices(settings, {"gradient": gradient, "curvature": factor})

    @classmethod
    def choose_at(cls, draft: Plan, uplink: type[Uplink], start: Start) -> Choices:
        settings = Settings(
            centre=start.point.tolist(),
            whitening=_whitening(start.curvature).tolist(),
            spread=max(start.dispersion / draft.study.mean_rows, 1e-18) ** 0.5,
            curvature_damping=_damping(draft.model, start.move),
        )
        return cls.choose(draft, uplink)._replace(settings=settings)

    def measure(self, objective: Objective, public: Noise) -> Measurements:
        settings, mean_rows = self.settings, self.plan.study.mean_rows
        smoothing = Smoothing(
            centre_variance=settings.centre_variance,
            row_dispersion=settings.spread**2 * mean_rows,
            curvature_damping=settings.curvature_damping,
        )
        expansion = objective.expand(self.centre, self.whitening, smoothing)
        return {
            **measure_rows(objective, self.blocks),
            "gradient": expansion.gradient / (mean_rows * settings.spread),
            "curvature": expansion.curvature_factor(weight=1 / mean_rows),
        }

    def quadratic(self, sums: Sums) -> WaveQuadratic:
        plan, spread, noise = self.plan, self.settings.spread, sums.gram_noise["curvature"]
        to_u = np.linalg.inv(self.whitening)
        sizes = rows_by_group(sums, plan.study) / plan.study.mean_rows  # of groups, in typical workers
        strength = float(np.trace(sums.total("curvature")))
        # Written over the sums, which are large.
        curvatures = np.matmul(to_u.T @ sums["curvature"], to_u, out=sums["curvature"])
        if plan.study.ridge:
            curvatures += np.multiply.outer(sizes, plan.penalty.curvature)
        # Where signals are clipped on purpose, a shrunken curvature only slows the steps.
        clipped = sums.clipped["gradient"] if self.clips_honest_workers else max(sums.clipped.values())
        return WaveQuadratic(
            centre=self.centre,
            workers=sums.workers,
            groups=sums.groups,
            gradients=spread * sums["gradient"] @ to_u + np.outer(sizes, plan.penalty.gradient(self.centre)),
            curvatures=curvatures,
            worker_dispersion=spread**2,
            gradient_noise=spread**2 * (to_u.T * sums.variances["gradient"]) @ to_u,
            curvature_variance=noise.entry_variance,
            curvature_excess=DAMPED_EXCESS * self.settings.curvature_damping,
            expected_square_move=self.settings.centre_variance * strength,
            curvature_floor=np.linalg.eigvalsh((to_u.T * noise.floor) @ to_u)[0],
            clipped=clipped,
        )

    def settings_at(self, estimate: Estimate, latest: Sequence[Wave]) -> Settings:
        plan = self.plan
        # A small wave may hold none of a rare outcome, which must still fit when it comes. So unless the
        # model leaves the residuals' size free, the spread is at least what its likelihood implies.
        # Counts above 1 are not rare, and may vary less than that.
        row_curvature = float(intercept_direction(plan) @ estimate.curvature @ intercept_direction(plan))
        least = (plan.study.mean_rows * max(row_curvature, 1) ** 2) ** -0.5
        if plan.model.scaled:
            least = self.settings.spread / FASTEST_SHRINKING
        spread = max(_gradient_spread(latest), least, 1e-9)
        # The final answer shares the workers so far with this centre, and differs from it only by the others.
        # More may come than the study expects, so a tenth is always taken to be missing.
        share_to_come = max(1 - estimate.workers / (plan.study.workers or 1), 0.1)
        return Settings(
            centre=estimate.centre.tolist(),
            whitening=_whitening(estimate.curvature).tolist(),
            spread=spread,
            curvature_damping=_damping(plan.model, estimate.move),
            centre_variance=spread**2 / estimate.workers * share_to_come,
        )


def _whitening(curvature: Floats) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(curvature)
    eigenvalues = np.maximum(eigenvalues, WEAKEST_DIRECTION * eigenvalues[-1])
    return np.asarray((eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T)


def _damping(model: Model, move_in_eta: float) -> float:
    """Where the curvature jumps, it can vanish at a far centre. Damping fades as the centre settles."""
    if model.smooth:
        return 0.0
    # It is full while the last move was over half the threshold, and falls as the move's square.
    half_threshold = model.bend_length(residual_spread=np.inf) / 2
    return float(np.clip((move_in_eta / half_threshold) ** 2, LEAST_DAMPING, 1))


def _gradient_spread(waves: Sequence[Wave]) -> float:
    """The root mean square of a whitened gradient's entries, from their mean and the groups' scatter."""
    parts = [wave.sums("gradient") for wave in waves]
    totals, sizes = (
        np.vstack([own["gradient"] for own in parts]),
        np.concatenate([own.group_sizes for own in parts]),
    )
    mean = totals.sum(axis=0) / sizes.sum()
    variance = ((totals - np.outer(sizes, mean)) ** 2).sum(axis=0) / sizes.sum()
    return float(waves[-1].plan.settings["spread"] * np.sqrt((mean**2 + variance).mean()))
