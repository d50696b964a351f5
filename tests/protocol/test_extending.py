"""A new model, statistic or uplink is one class and one line of a table."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from msgspec import Struct
from statsmodels.duration.hazard_regression import PHReg

import fedshot.methods.exact
from fedshot.errors import InputError
from fedshot.methods import METHODS, build_estimator
from fedshot.models import FAMILIES, Model
from fedshot.models.newton import Derivatives
from fedshot.models.objective import Expansion, Objective
from fedshot.protocol.bits import Layout
from fedshot.protocol.blocks import Gram, Integer, Magnitude, Vector
from fedshot.protocol.estimator import Method
from fedshot.protocol.solution import GroupScores, Solution
from fedshot.protocol.statistic import Choices, Statistic
from fedshot.protocol.sums import Sums
from fedshot.protocol.tally import FixedPoint, Tally
from fedshot.protocol.uplink import Uplink
from fedshot.uplinks import UPLINKS
from made_up import distance, errors_are_as_stated, fitted, kinds, made_up_plan, made_up_rows

WIDTH, FRACTION_BITS = 44, 24


class NoNoise(NamedTuple):
    floor: np.ndarray
    entry_variance: float = 0.0

    def of_product(self, vector):
        return np.zeros((len(vector), len(vector)))


class SumsOnly(Uplink):
    """Fixed point, added up before anything is decoded, which shows that no statistic here needs more.

    It hides nothing. Masks would also need a modulus, `protect`, and a party that knows their sums.
    """

    def __init__(self, plan, blocks):
        super().__init__(plan, blocks)
        ends = list(accumulate((int(np.prod(shape_of(block))) for block in blocks), initial=0))
        self.fields = {block.name: slice(*span) for block, span in zip(blocks, pairwise(ends), strict=True)}
        self.layout, self.keys = Layout([1 << WIDTH] * ends[-1]), set()

    @classmethod
    def privacy(cls, study):
        return "sums only"

    @classmethod
    def fewest_bits(cls, blocks):
        return WIDTH * sum(int(np.prod(shape_of(block))) for block in blocks)

    @classmethod
    def choose(cls, draft, blocks, magnitudes):
        return {}

    def encode(self, measured, public):
        parts = [
            measured[b.name].mT @ measured[b.name] if isinstance(b, Gram) else measured[b.name]
            for b in self.blocks
        ]
        values = np.hstack([part.reshape(len(public), -1) for part in parts])
        return np.rint(values * 2**FRACTION_BITS).astype(np.int64) + (1 << (WIDTH - 1))

    def tally(self, codes, public):
        tables = {"codes": FixedPoint(low=codes), "workers": FixedPoint.whole(np.ones(len(codes), np.int64))}
        return Tally.of(len(codes), self.groups(public), tables)

    def sums(self, tally, names):
        values = (tally["codes"] - tally["workers"] * 2.0 ** (WIDTH - 1)) / 2**FRACTION_BITS
        sums = Sums(groups=tally.groups, group_sizes=tally["workers"][:, 0])
        for block in self.blocks:
            shape = shape_of(block)
            sums.blocks[block.name] = values[:, self.fields[block.name]].reshape(-1, *shape)
            sums.clipped[block.name] = 0.0
            sums.variances[block.name], sums.gram_noise[block.name] = (
                np.zeros(shape),
                NoNoise(np.zeros(shape[:1])),
            )
        return sums


def shape_of(block):
    if isinstance(block, Gram):
        return (block.columns, block.columns)
    return () if isinstance(block, Integer) else (block.entries,)


@pytest.mark.parametrize(
    ("family", "workers", "n", "method", "form"),
    [
        ("linear", 2000, 3, "surrogate", "exact"),
        ("logistic", 2000, 1, "surrogate", "box"),
        ("logistic", 5, 400, "surrogate", "local"),
        ("poisson", 20, 100, "waves", "local"),
        ("poisson", 3000, 2, "waves", "fleet"),
    ],
)
def test_an_uplink_that_shows_only_sums_serves_the_statistics_as_they_are(
    monkeypatch, family, workers, n, method, form
):
    # A real one would add a key of its own to `Study`.
    monkeypatch.setitem(UPLINKS, ("keep_signals",), SumsOnly)
    plan = made_up_plan(family, workers, 2, n, method=method, ridge=0.05, bits=4000, keep_signals=True)
    rows = made_up_rows(family, workers, 0, 2, n)
    result = fitted(plan, rows)
    assert (result.privacy, result.details["form"]) == ("sums only", form)
    assert result.reliable, result.findings
    assert distance(result, plan, rows) < 0.3


def test_mre_c_is_refused_before_any_signal_is_spent_if_the_uplink_shows_only_sums(monkeypatch):
    monkeypatch.setitem(UPLINKS, ("keep_signals",), SumsOnly)
    with pytest.raises(InputError, match="reads each signal by itself"):
        made_up_plan("linear", 2000, 2, method="mre-c", keep_signals=True)


def test_an_uplink_sets_the_least_default_budget_and_never_drops_another_key(monkeypatch):
    monkeypatch.setitem(UPLINKS, ("keep_signals",), SumsOnly)
    assert made_up_plan("linear", 2000, 2, method="surrogate", keep_signals=True).bits == 9 * WIDTH
    with pytest.raises(InputError, match="`epsilon` and `keep_signals` together"):
        made_up_plan("linear", 2000, 2, keep_signals=True, epsilon=1.0)


class OneStep(Statistic):
    """One Newton step from the origin, from the entries of each worker's gradient and curvature there."""

    def __init__(self, plan):
        super().__init__(plan)
        self.settings = Struct()
        self.blocks = [Vector(name="both", key="channel", entries=plan.d + plan.d**2, fewest_bits=32)]

    @classmethod
    def default_bits(cls, draft):
        return 200

    @classmethod
    def choose(cls, draft, uplink):
        return Choices(Struct(), {"both": Magnitude(smallest=1, largest=100, cutoff=30)})

    def measure(self, objective, public):
        at_origin = objective.derivatives(np.zeros(objective.d))
        return {"both": np.hstack([at_origin.gradient, at_origin.curvature.reshape(objective.workers, -1)])}

    def solve(self, waves):
        sums, d = waves[0].sums(), self.plan.d
        gradients, curvatures = sums["both"][:, :d], sums["both"][:, d:].reshape(-1, d, d)
        curvatures = (curvatures + curvatures.mT) / 2
        point = -np.linalg.solve(curvatures.sum(axis=0), gradients.sum(axis=0))
        return Solution(
            point=point,
            rows=sums.workers,
            curvature=curvatures.sum(axis=0),
            scores=GroupScores(gradients + curvatures @ point, curvatures),
            added_noise=np.diag(sums.variances["both"][:d]),
        )


@pytest.mark.parametrize("keys", [{}, {"epsilon": 8.0}])
def test_a_new_statistic_gets_every_uplink_and_the_verdict(monkeypatch, keys):
    monkeypatch.setattr(fedshot.methods.exact, "OneStep", OneStep, raising=False)  # in place of a new file
    monkeypatch.setattr(
        fedshot.methods, "METHODS", [*METHODS, Method(name="one-step", statistic="exact.OneStep")]
    )
    plan, rows = (
        made_up_plan("linear", 20_000, 2, method="one-step", **keys),
        made_up_rows("linear", 20_000, 0, 2),
    )
    assert isinstance(build_estimator(plan).statistic, OneStep)
    result = fitted(plan, rows)
    assert result.reliable, result.findings
    assert distance(result, plan, rows) < (3 * result.widening if keys else 0.01)
    assert "too-few-signals" in kinds(fitted(plan, rows.span(0, 8)))


@dataclass(frozen=True)
class PartialLikelihood(Objective):
    """Cox's, within each worker, for times with no ties and no censoring."""

    z: np.ndarray
    offset: np.ndarray
    times: np.ndarray

    @property
    def shape(self):
        return self.z.shape

    def select(self, workers):
        return PartialLikelihood(self.z[workers], self.offset[workers], self.times[workers])

    def _at(self, points):
        """Each row's eta, and the chance of each row j to be the one that fails at row i's time."""
        eta = (self.z @ np.broadcast_to(points, (self.workers, self.d))[..., None])[..., 0] + self.offset
        risks = (self.times[:, None, :] >= self.times[:, :, None]) * np.exp(eta)[:, None, :]
        return eta - np.log(risks.sum(axis=2)), risks / risks.sum(axis=2, keepdims=True)

    def derivatives(self, points):
        log_chances, chances = self._at(points)
        means = chances @ self.z
        curvature = (self.z * chances.sum(axis=1)[..., None]).mT @ self.z - means.mT @ means
        return Derivatives(-log_chances.mean(axis=1), (means - self.z).mean(axis=1), curvature / self.rows)

    def expand(self, centres, basis=None, smoothing=None):
        _, chances = self._at(centres)
        means = chances @ self.z
        scores = means - self.z + self.z * chances.sum(axis=1)[..., None] - chances.mT @ means
        # Not Cholesky's factor: a site with few rows or a constant column has a singular curvature.
        sizes, axes = np.linalg.eigh(self.derivatives(centres).curvature * self.rows)
        factor = np.sqrt(np.maximum(sizes, 0))[..., None] * axes.mT
        directions = np.hstack([scores, factor]) @ (np.eye(self.d) if basis is None else basis)
        is_score = np.tile(np.arange(self.rows + self.d) < self.rows, (self.workers, 1))
        return Expansion(directions, slopes=1.0 * is_score, curvatures=1.0 * ~is_score)


class Cox(Model):
    """For centred covariates. docs/architecture.md lists what a full one also needs."""

    def objective(self, batch):
        return PartialLikelihood(batch.x, batch.columns["offset"], batch.columns["response"])

    def mean(self, eta):
        return np.exp(eta)

    def link(self, mean):
        return 0.0  # the baseline hazard takes the place of an intercept

    def typical_curvature(self, mean):
        return 1.0


@pytest.mark.parametrize(
    ("sites", "rows", "method"), [(4, 300, "surrogate"), (20, 100, "waves"), (300, 12, "waves")]
)
def test_a_model_whose_rows_interact_is_fitted_and_pooled_by_site(monkeypatch, sites, rows, method):
    monkeypatch.setitem(FAMILIES, "cox", Cox)
    rng, site = np.random.default_rng(0), np.repeat(np.arange(sites), rows)
    x = rng.normal(size=(len(site), 2))
    x[site == 0, 1] = 0  # a site's own curvature may be singular
    time = rng.exponential(np.exp(rng.normal(size=sites)[site] - x @ [0.5, -0.3]))
    table = pd.DataFrame({"site": site, "time": time, "a": x[:, 0], "b": x[:, 1]})
    expected = PHReg(time, x, strata=site).fit()

    fit = fedshot.fit("time ~ 0 + a + b", table, family="cox", worker_column="site")
    assert (fit.result.method, fit.reliable) == (method, True), fit.result.findings
    np.testing.assert_allclose(fit.pooled, expected.params, atol=1e-6)
    assert (np.abs(fit.params - expected.params) < 0.5 * expected.bse).all()
    assert errors_are_as_stated(fit.result, expected.bse)
    assert fit.result.widening < 1.4
    with pytest.raises(InputError, match="not a sum over rows"):
        fedshot.fit("time ~ 0 + a + b", table, family="cox", worker_column="site", method="mre-c")
