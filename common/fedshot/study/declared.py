"""What follows from a study's declared ranges, centres, spreads and levels.

A study says nothing that relates two columns, so here they are taken as independent of each other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from fedshot.arrays import Floats
from fedshot.errors import InputError
from fedshot.models import find_family
from fedshot.models.rows import Batch
from fedshot.study.keys import Study
from fedshot.study.terms import ExpandedFormula, Factor
from fedshot.table.transforms import POWERS, TRANSFORMS

# A Gauss-Hermite rule, which has a normal distribution's moments up to the ninth.
NORMAL_POINTS, _weights = hermegauss(5)
NORMAL_SHARES = _weights / _weights.sum()


class Marginal(NamedTuple):
    """The distribution of one factor."""

    low: float
    high: float
    mean: float
    spread: float  # the standard deviation


def marginal(study: Study, factor: Factor) -> Marginal:
    if factor.level is not None:
        share = level_shares(study, factor.variable)[factor.level]
        return Marginal(low=0.0, high=1.0, mean=share, spread=(share * (1 - share)) ** 0.5)
    column = study.columns.get(factor.variable)
    if column is None or column.range is None:
        raise InputError(f"the study gives no range for {factor.variable!r}; add it under [columns]")
    # What is not declared is that of a uniform distribution over the range.
    low, high = column.range
    mean = (low + high) / 2 if column.centre is None else column.centre
    spread = (high - low) / 12**0.5 if column.spread is None else column.spread
    return Marginal(low=low, high=high, mean=mean, spread=spread)


def level_shares(study: Study, variable: str) -> dict[str, float]:
    column = study.columns[variable]
    levels = column.levels or ()
    counts = np.maximum(column.counts or [1] * len(levels), 1)
    return dict(zip(levels, (counts / counts.sum()).tolist(), strict=True))


def term_means(study: Study, formula: ExpandedFormula) -> Floats:
    """E[x] of the design matrix."""
    means = np.ones(len(formula.terms))
    for shares, values in _by_source(study, formula):
        means *= shares @ values
    return means


def second_moments(study: Study, formula: ExpandedFormula) -> Floats:
    """E[x·xᵀ] of the design matrix: for independent columns, the product of a matrix for each."""
    moments = np.ones((len(formula.terms),) * 2)
    for shares, values in _by_source(study, formula):
        moments *= (values.T * shares) @ values
    return moments


def _by_source(study: Study, formula: ExpandedFormula) -> Iterator[tuple[Floats, Floats]]:
    """For each independent variable, (points,) shares of the rows, and its (points, d) part in each term."""
    by_source: dict[tuple[str, bool], list[tuple[int, Factor]]] = {}
    for place, term in enumerate(formula.terms):
        for factor in term.factors:
            by_source.setdefault(_source(study, factor), []).append((place, factor))
    for (variable, is_numeric), factors in by_source.items():
        if is_numeric:
            shares, own = NORMAL_SHARES, [_at(study, factor, NORMAL_POINTS) for _, factor in factors]
        else:
            by_level = level_shares(study, variable)
            shares = np.array([*by_level.values()])
            own = [np.array([*by_level]) == factor.level for _, factor in factors]
        values = np.ones((len(shares), len(formula.terms)))
        for (place, _), column in zip(factors, own, strict=True):
            values[:, place] *= column
        yield shares, values


def _at(study: Study, factor: Factor, standard: Floats, within_range: bool = False) -> Floats:
    """A numeric factor, where its source lies so many spreads from its centre."""
    variable = _source(study, factor)[0]
    own = marginal(study, Factor(variable, factor.column))
    values = own.mean + own.spread * standard
    if within_range:
        values = np.clip(values, own.low, own.high)
    return values if variable == factor.variable else TRANSFORMS[factor.transform](values)


def term_ranges(study: Study, formula: ExpandedFormula) -> tuple[Floats, Floats]:
    """The lowest and highest value of each column of the design matrix."""
    ranges = []
    for term in formula.terms:
        low = high = 1.0
        for own in (marginal(study, factor) for factor in term.factors):
            corners = [low * own.low, low * own.high, high * own.low, high * own.high]
            low, high = min(corners), max(corners)
        ranges.append((low, high))
    lows, highs = np.array(ranges).T
    return lows, highs


def stand_in_rows(study: Study, formula: ExpandedFormula, workers: int, rows: int) -> Batch:
    """Made-up rows with the declared columns, from which a method judges the size of what it will send."""
    rng, shape = np.random.default_rng(0), (workers, rows)
    drawn: dict[tuple[str, bool], Floats] = {}  # so that a variable has the same values in every term

    def draw(factor: Factor) -> Floats:
        if factor.level is None:
            standard = drawn.setdefault(_source(study, factor), rng.standard_normal(shape))
            return _at(study, factor, standard, within_range=True)
        shares = level_shares(study, factor.variable)
        codes = drawn.setdefault(
            _source(study, factor), rng.choice(len(shares), shape, p=[*shares.values()]) * 1.0
        )
        return np.asarray(codes == list(shares).index(factor.level), np.float64)

    x: Floats = np.ones((*shape, len(formula.terms)))
    for place, term in enumerate(formula.terms):
        for factor in term.factors:
            x[..., place] *= draw(factor)
    columns = {role: draw(factor) for role, factor in formula.roles.items()}
    if formula.response.level is None and find_family(study.family)().has_binary_labels:
        columns["response"] = (rng.random(shape) < marginal(study, formula.response).mean) * 1.0
    return Batch(x, columns)


def _source(study: Study, factor: Factor) -> tuple[str, bool]:
    """Its variable, and whether it takes that as a number. A formula can have both `month` and `C(month)`.

    A power follows from its column. Taken as independent, a year and its square and cube could not be told
    apart.
    """
    is_power = factor.transform in POWERS.values() and factor.column in study.columns
    has_range = is_power and study.columns[factor.column].range is not None
    return factor.column if has_range else factor.variable, factor.level is None
