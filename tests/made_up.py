"""Made-up tables with known coefficients, and studies rehearsed on them without a file in between."""

import msgspec
import numpy as np

from fedshot.inference.pooled import pooled_fit
from fedshot.methods import build_estimator
from fedshot.methods.planning import first_plan
from fedshot.models.rows import Rows
from fedshot.protocol.driver import TablePopulation, rehearse
from fedshot.protocol.estimator import Wave
from fedshot.protocol.steps import encode_rows, tally_payloads
from fedshot.results.decoding import decode_result
from fedshot.study import Column, Study
from fedshot.study.terms import ExpandedFormula, Factor, Term

FAMILIES = ["linear", "logistic", "poisson", "huber"]
LABELS = {
    "linear": Column(range=(-15, 15), centre=0.3, spread=1.2),
    "huber": Column(range=(-500, 500), centre=0.3, spread=1.8),
    "logistic": Column(range=(0, 1), centre=0.57, spread=0.5),
    "poisson": Column(range=(0, 200), centre=1.6, spread=1.7),
}


def truth(d):
    return np.array([0.3, *(0.6 * (-1) ** np.arange(d - 1) / np.sqrt(d - 1))])


def made_up_plan(family, workers, d=3, n=1, **keys):
    names = [f"x{j}" for j in range(1, d)]
    columns = {name: Column(range=(-6, 6), centre=0, spread=1) for name in names} | {"y": LABELS[family]}
    fields = {"workers": workers, "mean_rows": n, "max_rows": n, "columns": columns, "family": family} | keys
    study = Study(formula="y ~ " + " + ".join(names), **fields)
    terms = (Term("Intercept", ()), *(Term(name, (Factor(name, name),)) for name in names))
    return first_plan(study, ExpandedFormula(Factor("y", "y"), terms))


def made_up_rows(family, workers, seed, d=3, n=1):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((workers * n, d))
    x[:, 0] = 1
    eta = x @ truth(d)
    y = {
        "linear": lambda: eta + rng.standard_normal(len(eta)) * (0.6 + 0.5 * np.abs(x[:, 1])),
        "huber": lambda: eta + rng.standard_t(3, len(eta)),
        "logistic": lambda: 1.0 * (rng.random(len(eta)) < 1 / (1 + np.exp(-eta))),
        "poisson": lambda: 1.0 * rng.poisson(np.exp(eta)),
    }[family]()
    return rows_of(x, y, np.full(workers, n))


def rows_of(x, y, counts):
    return Rows(x, {"response": y}, counts)


def with_response(rows, y):
    return rows_of(rows.x, y, rows.counts)


def keys_of(rows, seed=0):
    """Stand-ins for the hashes of ids. Other keys give other noise."""
    return np.random.default_rng([seed, 1]).integers(0, 2**64, len(rows.counts), np.uint64)


def waves_of(plan, rows, keys):
    return rehearse(build_estimator(plan), TablePopulation(rows, keys))


def simulated(fleet, **keys):
    """The waves of a synthetic fleet, under a study with these keys."""
    return rehearse(build_estimator(fleet.plan(**keys)), fleet)


def answered(estimator, rows, keys):
    """A wave in which all these workers answer one plan."""
    return Wave(estimator, tally_payloads(estimator, encode_rows(estimator, rows, keys), keys))


def plain_codes(estimator, batch, keys):
    """Before any private noise."""
    public = estimator.plan.noise(keys)
    return estimator.uplink.encode(
        estimator.statistic.measure(estimator.plan.objective(batch), public), public
    )


def contents(tally):
    """Equal for tallies that hold the same sums."""
    tables = {name: (table.high.tolist(), table.low.tolist()) for name, table in tally.tables.items()}
    return tally.workers, tally.keys.tolist(), tables


def fitted(plan, rows, seed=0):
    return decode_result(waves_of(plan, rows, keys_of(rows, seed)))


def numbers(named):
    return np.array(list(named.values()))


def distance(result, plan, rows):
    """The root mean square distance from the pooled fit, in its standard errors."""
    coefficients, errors = pooled_fit(plan, rows)
    return np.sqrt(np.mean(((numbers(result.estimate) - coefficients) / errors) ** 2))


def covers(result, coefficients):
    low, high = numbers(result.interval).T
    return (low <= coefficients) & (coefficients <= high)


def kinds(result, fatal=True):
    return {finding.kind for finding in result.findings if finding.fatal == fatal}


def replaced(struct, **changes):
    return msgspec.structs.replace(struct, **changes)


def errors_are_as_stated(result, pooled_errors):
    """None is much below the pooled fit's, or much further above it than `widening` says."""
    ratios = numbers(result.std_error) / pooled_errors
    return ratios.min() > 0.85 and ratios.max() < 1.15 * result.widening
